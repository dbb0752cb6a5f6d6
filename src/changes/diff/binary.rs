//! The body of a patch to a file that is not text, as `git apply` takes it.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use ring::digest::{Algorithm, Context};

use crate::text;

const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// The letter that starts a line says how many bytes it holds, from 1.
const LENGTHS: &[u8; 52] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// It holds the new content whole. Of the old it has only the name, by which git checks the file.
pub fn body(
    old: Option<&[u8]>,
    new: Option<&[u8]>,
    hash: &'static Algorithm,
) -> io::Result<String> {
    let [old_name, new_name] = [old, new].map(|content| blob_name(content, hash));
    let new = new.unwrap_or_default();
    let mut body =
        format!("index {old_name}..{new_name}\nGIT binary patch\nliteral {}\n", new.len());
    let mut deflated = ZlibEncoder::new(Vec::new(), Compression::fast());
    deflated.write_all(new)?;
    for line in deflated.finish()?.chunks(LENGTHS.len()) {
        body.push(LENGTHS[line.len() - 1].into());
        for group in line.chunks(4) {
            let mut padded = [0; 4];
            padded[..group.len()].copy_from_slice(group);
            let number = u32::from_be_bytes(padded);
            let digit = |place| char::from(DIGITS[(number / 85_u32.pow(place) % 85) as usize]);
            body.extend((0..5).rev().map(digit));
        }
        body.push('\n');
    }
    Ok(body + "\n")
}

/// All zeros for a file that is not there.
fn blob_name(content: Option<&[u8]>, hash: &'static Algorithm) -> String {
    let Some(content) = content else { return "00".repeat(hash.output_len()) };
    let mut digest = Context::new(hash);
    digest.update(format!("blob {}\0", content.len()).as_bytes());
    digest.update(content);
    text::hex(digest.finish().as_ref())
}
