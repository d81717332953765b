//! Parses a property block as RocketMQ does. The block is a sequence of `name 0x01 value 0x02` pairs.

pub(crate) const NAME_END: u8 = 0x01;
pub(crate) const PAIR_END: u8 = 0x02;
pub(crate) const KEY_SEPARATOR: u8 = b' ';

pub(crate) const KEYS: &str = "KEYS";
pub(crate) const TAGS: &str = "TAGS";
pub(crate) const UNIQ_KEY: &str = "UNIQ_KEY";
pub(crate) const DELAY: &str = "DELAY";
pub(crate) const UNIT_CRC: &str = "__CRC32#";

/// The maximum length of a property block, whose length field is a signed 16-bit integer.
pub(crate) const MAX_LEN: usize = i16::MAX as usize;

/// The size of a disk sector, the smallest amount of data that a torn write can lose.
pub(crate) const SECTOR_LEN: usize = 512;

const WORD_LEN: usize = size_of::<u64>();

/// Returns the names and values in stored order, skipping pairs that lack a name or a value.
#[inline]
pub(crate) fn pairs(block: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut rest = block;
    std::iter::from_fn(
        #[inline(always)]
        move || {
            while !rest.is_empty() {
                let (pair, after) = rest.split_at(len_before(PAIR_END, rest));
                let name_len = len_before(NAME_END, &rest[..rest.len().min(pair.len() + WORD_LEN)]);
                rest = after.get(1..).unwrap_or_default();
                if name_len > 0 && name_len + 1 < pair.len() {
                    return Some((&pair[..name_len], &pair[name_len + 1..]));
                }
            }
            None
        },
    )
}

/// Returns the index of the first `wanted` byte, or the length if there is none. `memchr` is slower on such short
/// input.
#[inline(always)]
fn len_before(wanted: u8, bytes: &[u8]) -> usize {
    const ONES: u64 = u64::MAX / 0xFF;
    let (words, rest) = bytes.as_chunks::<WORD_LEN>();
    for (index, &word) in words.iter().enumerate() {
        let differences = u64::from_le_bytes(word) ^ (ONES * u64::from(wanted));
        // The lowest set bit of `zeros` belongs to the first byte that equals `wanted`.
        let zeros = differences.wrapping_sub(ONES) & !differences & (ONES << 7);
        if zeros != 0 {
            return index * WORD_LEN + zeros.trailing_zeros() as usize / 8;
        }
    }
    words.len() * WORD_LEN + rest.iter().position(|&byte| byte == wanted).unwrap_or(rest.len())
}

/// Returns the value of the last property called `name`.
#[inline]
pub(crate) fn find<'a>(block: &'a [u8], name: &str) -> Option<&'a [u8]> {
    pairs(block).filter(|pair| pair.0 == name.as_bytes()).last().map(|pair| pair.1)
}

/// Returns true if a stored value reads as `text`. Invalid UTF-8 is indexed and displayed as replacement characters, so
/// that form matches too.
#[inline]
pub(crate) fn reads_as(value: &[u8], text: &[u8]) -> bool {
    value == text || (!value.is_ascii() && String::from_utf8_lossy(value).as_bytes() == text)
}

/// Removes and returns the first key from the remainder of a space-separated `KEYS` value.
#[inline]
pub(crate) fn take_key<'a>(keys: &mut &'a [u8]) -> Option<&'a [u8]> {
    let from_key = &keys[keys.iter().position(|&byte| byte != KEY_SEPARATOR)?..];
    let len = len_before(KEY_SEPARATOR, from_key);
    *keys = &from_key[len..];
    Some(&from_key[..len])
}

/// Returns true if `block` ends in a zero or contains a sector's worth of zeros, as after a torn write.
#[inline]
pub(crate) fn looks_torn(block: &[u8]) -> bool {
    block.last() == Some(&0) || has_zeroed_sector(block)
}

#[inline]
pub(crate) fn has_zeroed_sector(bytes: &[u8]) -> bool {
    bytes.len() >= SECTOR_LEN && bytes.split(|&byte| byte != 0).any(|run| run.len() >= SECTOR_LEN)
}

pub(crate) fn has_two_nuls(bytes: &[u8]) -> bool {
    bytes.windows(2).any(|pair| pair == [0, 0])
}

/// Returns true if the end of a property block, where the whole-unit CRC would be stored, looks overwritten with
/// garbage: it contains two consecutive NULs or is not UTF-8. `end` is the last bytes of the block, and `len` is the
/// block's length.
#[inline]
pub(crate) fn ends_in_garbage(end: &[u8], len: usize) -> bool {
    // An intact unit never ends in two NULs or invalid UTF-8: if its properties would, the encoder appends the
    // whole-unit CRC after them. But a property block near the maximum length may lack the room for that CRC plus the
    // 17 bytes that identify a batch or transaction, so such a block is never reported as garbage.
    const MAX_CHECKED_LEN: usize = MAX_LEN - 64;
    let is_garbage = || {
        let is_continuation = |byte: &&u8| **byte & 0xC0 == 0x80;
        let cut_character = if len > end.len() { end.iter().take(3).take_while(is_continuation).count() } else { 0 };
        has_two_nuls(end) || str::from_utf8(&end[cut_character..]).is_err()
    };
    // `fold` has no branch per byte, unlike `all`, so it compiles to a few vector instructions.
    let is_ascii_text = end.iter().fold(true, |all, byte| all & (byte.cast_signed() > 0));
    !is_ascii_text && len <= MAX_CHECKED_LEN && is_garbage()
}

#[cfg(test)]
mod tests;
