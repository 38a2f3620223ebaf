//! Byte-pair encoding from a vocabulary alone, whose tokens are listed in the order of their merges.
//!
//! That holds for the usual BPE vocabularies. For others the result is only a guess.

use rustc_hash::FxHashMap;

pub struct Merges<'a> {
    /// Each token's place in its vocabulary.
    ranks: FxHashMap<&'a [u8], u32>,
    /// Whether merging starts from bytes. SentencePiece starts from characters.
    is_byte_level: bool,
}

impl<'a> Merges<'a> {
    pub fn new(tokens: impl Iterator<Item = &'a [u8]>) -> Self {
        let ranks = FxHashMap::from_iter(tokens.zip(0..));
        let splits_character = |token: &&[u8]| token.len() > 1 && str::from_utf8(token).is_err();
        Self { is_byte_level: ranks.keys().any(splits_character), ranks }
    }

    pub fn has(&self, token: &[u8]) -> bool {
        self.ranks.contains_key(token)
    }

    /// The first token of `bytes`, encoded on their own. If none fits, their first byte.
    pub fn first_token<'b>(&self, bytes: &'b [u8]) -> &'b [u8] {
        if bytes.is_empty() || self.has(bytes) {
            return bytes;
        }
        let mut bounds = vec![0];
        while let Some(&start) = bounds.last().filter(|&&start| start < bytes.len()) {
            let end = start + (bytes[start].leading_ones() as usize).max(1);
            let is_whole =
                !self.is_byte_level && bytes.get(start..end).is_some_and(|c| self.has(c));
            bounds.push(if is_whole { end } else { start + 1 });
        }
        let rank =
            |(at, pair): (usize, &[usize])| Some((self.ranks.get(&bytes[pair[0]..pair[2]])?, at));
        while let Some((_, at)) = bounds.windows(3).enumerate().filter_map(rank).min() {
            bounds.remove(at + 1);
        }
        &bytes[..bounds[1]]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_earliest_merge_wins() {
        let tokens = ["bc", "ab", "中", "中文", "文"];
        let merges = Merges::new(tokens.map(str::as_bytes).into_iter());
        for (text, first) in [("abc", "a"), ("abd", "ab"), ("中文字", "中文"), ("x", "x")] {
            assert_eq!(merges.first_token(text.as_bytes()), first.as_bytes());
        }
    }
}
