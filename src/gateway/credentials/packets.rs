//! Git's packets, as `gitprotocol-common(5)` has them: four hex digits of length, and then the data.

/// The packet that ends a list.
pub const FLUSH: &[u8] = b"0000";
pub const HEADER: usize = 4;
/// What fits in a packet after a band's number.
pub const MAX_IN_BAND: usize = 65515;

pub fn packet(data: &[u8]) -> Vec<u8> {
    [format!("{:04x}", HEADER + data.len()).as_bytes(), data].concat()
}

/// `data` in packets that each start with the number of a band.
pub fn in_band(band: u8, data: &[u8]) -> Vec<u8> {
    if data.is_empty() {
        return packet(&[band]);
    }
    data.chunks(MAX_IN_BAND).flat_map(|part| packet(&[&[band], part].concat())).collect()
}

/// The length that a packet's header gives, the header included.
pub fn length(header: &[u8]) -> Option<usize> {
    if header.len() != HEADER || !header.iter().all(u8::is_ascii_hexdigit) {
        return None;
    }
    usize::from_str_radix(str::from_utf8(header).ok()?, 16).ok()
}

pub enum List<'a> {
    Whole(Vec<&'a [u8]>),
    /// More bytes are needed.
    Unfinished,
    Malformed,
}

/// The data of the packets before the first flush.
pub fn list(mut bytes: &[u8]) -> List<'_> {
    let mut all = Vec::new();
    while let Some(header) = bytes.get(..HEADER) {
        match length(header) {
            Some(0) => return List::Whole(all),
            Some(length) if length > bytes.len() => break,
            Some(length) if length > HEADER => {
                all.push(&bytes[HEADER..length]);
                bytes = &bytes[length..];
            }
            _ => return List::Malformed,
        }
    }
    List::Unfinished
}
