//! Serde support for paths and arguments, which need not be UTF-8.
//! Text is stored as a string and anything else as `{"bytes": [...]}`. Use as `#[serde(with)]`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A path or other text: a string, or its `bytes` if it is not UTF-8.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Text {
    Utf8(String),
    Raw { bytes: Vec<u8> },
}

pub trait Portable {
    type Form: Serialize + DeserializeOwned;
    fn to_form(&self) -> Self::Form;
    fn from_form(form: Self::Form) -> Self;
}

impl Portable for OsString {
    type Form = Text;
    fn to_form(&self) -> Text {
        match self.to_str() {
            Some(text) => Text::Utf8(text.to_owned()),
            None => Text::Raw { bytes: self.as_bytes().to_vec() },
        }
    }
    fn from_form(form: Text) -> Self {
        match form {
            Text::Utf8(text) => text.into(),
            Text::Raw { bytes } => Self::from_vec(bytes),
        }
    }
}

impl Portable for PathBuf {
    type Form = Text;
    fn to_form(&self) -> Text {
        self.as_os_str().to_owned().to_form()
    }
    fn from_form(form: Text) -> Self {
        OsString::from_form(form).into()
    }
}

impl<T: Portable> Portable for Vec<T> {
    type Form = Vec<T::Form>;
    fn to_form(&self) -> Self::Form {
        self.iter().map(T::to_form).collect()
    }
    fn from_form(form: Self::Form) -> Self {
        form.into_iter().map(T::from_form).collect()
    }
}

impl<T: Portable> Portable for Option<T> {
    type Form = Option<T::Form>;
    fn to_form(&self) -> Self::Form {
        self.as_ref().map(T::to_form)
    }
    fn from_form(form: Self::Form) -> Self {
        form.map(T::from_form)
    }
}

impl<T: Portable> Portable for BTreeMap<String, T> {
    type Form = BTreeMap<String, T::Form>;
    fn to_form(&self) -> Self::Form {
        self.iter().map(|(name, value)| (name.clone(), value.to_form())).collect()
    }
    fn from_form(form: Self::Form) -> Self {
        form.into_iter().map(|(name, value)| (name, T::from_form(value))).collect()
    }
}

pub fn serialize<T: Portable, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
    value.to_form().serialize(serializer)
}

pub fn deserialize<'de, T: Portable, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    T::Form::deserialize(deserializer).map(T::from_form)
}
