//! The bytes that each token id stands for.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;

use crate::error::{Result, ensure};

/// How far past a tokenizer's last id a head is assumed to be padded when its width is not given.
const ASSUMED_PADDING: usize = 1024;

/// What an id is. Among ids with equal bytes, an encoder emits the greatest kind.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Stands for text that cannot be recovered: the unknown token, or an id in a head's padding.
    Unknown,
    /// Structure such as BOS, which spells nothing.
    Special,
    /// `<0xNN>`, emitted only for characters that have no piece.
    FallbackByte,
    Piece,
    /// Cut out of the text before the model sees it.
    Added,
}

#[derive(Debug, Clone)]
pub struct Vocabulary {
    bytes: Vec<u8>,
    offsets: Vec<usize>,
    kinds: Vec<Kind>,
    stops: Vec<u32>,
    /// What ends a turn's reasoning. Empty if none is looked for.
    closing: Vec<u8>,
    id_limit: usize,
}

impl Vocabulary {
    /// Builds a vocabulary from its tokens in id order.
    pub fn new(tokens: impl IntoIterator<Item = (Kind, Vec<u8>)>) -> Self {
        let (mut bytes, mut offsets, mut kinds) = (Vec::new(), vec![0], Vec::new());
        for (kind, spelling) in tokens {
            if kind > Kind::Special {
                bytes.extend(spelling);
            }
            offsets.push(bytes.len());
            kinds.push(kind);
        }
        let id_limit = kinds.len() + ASSUMED_PADDING;
        Self { bytes, offsets, kinds, stops: Vec::new(), closing: Vec::new(), id_limit }
    }

    /// Builds one in which the tokens around reasoning spell what another vocabulary's do.
    pub fn with_markers(self, spellings: &[(u32, Vec<u8>)], closing: &[u8]) -> Self {
        let token = |id| match spellings.iter().find(|(marker, _)| *marker == id) {
            Some((_, bytes)) => (Kind::Added, bytes.clone()),
            None => (self.kind(id), self.bytes(id).to_vec()),
        };
        let respelled = Self::new((0..self.size() as u32).map(token));
        Self { closing: closing.to_vec(), stops: self.stops, id_limit: self.id_limit, ..respelled }
    }

    /// Where the reasoning in `text` has ended, if it has.
    pub fn reasoning_end(&self, text: &[u8]) -> Option<usize> {
        // Most texts lack even its first byte, and `contains` finds that out a word at a time.
        let first = *self.closing.first().filter(|first| text.contains(first))?;
        let closes = |&at: &usize| text[at] == first && text[at..].starts_with(&self.closing);
        (0..text.len()).find(closes).map(|at| at + self.closing.len())
    }

    /// Accepts ids up to the width of the model's head.
    pub fn with_head_width(mut self, width: usize) -> Self {
        self.id_limit = width.max(self.size());
        self
    }

    /// Sets the ids that end a completion, the main one first.
    pub fn with_stops(mut self, stops: &[i64]) -> Result<Self> {
        self.stops = stops.iter().map(|&id| self.check(id)).collect::<Result<_>>()?;
        Ok(self)
    }

    /// The number of ids that the tokenizer defines.
    pub fn size(&self) -> usize {
        self.kinds.len()
    }

    pub fn check(&self, id: i64) -> Result<u32> {
        ensure!(
            (0..=i64::from(u32::MAX)).contains(&id) && (id as usize) < self.id_limit,
            "token id {id} is out of range for a tokenizer with {} ids",
            self.size()
        );
        Ok(id as u32)
    }

    pub fn kind(&self, id: u32) -> Kind {
        self.kinds.get(id as usize).copied().unwrap_or(Kind::Unknown)
    }

    /// The visible bytes of `id`: none for special, unknown and padded ids.
    pub fn bytes(&self, id: u32) -> &[u8] {
        match self.offsets.get(id as usize..id as usize + 2) {
            Some(&[start, end]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    /// Adds the bytes of `id` to `text`, and returns how many they are.
    #[inline]
    pub fn append_bytes(&self, id: u32, text: &mut Vec<u8>) -> usize {
        let spelling = self.bytes(id);
        let start = self.offsets.get(id as usize).map_or(0, |&start| start);
        // A copy of a fixed size is one instruction, where any other is a call.
        match self.bytes[start..].first_chunk::<16>() {
            Some(wide) if spelling.len() <= wide.len() => {
                text.extend_from_slice(wide);
                text.truncate(text.len() - wide.len() + spelling.len());
            }
            _ => text.extend_from_slice(spelling),
        }
        spelling.len()
    }

    /// For each id, whether the encoder never emits it: it holds an added token, or is the fallback
    /// for a byte that has a piece.
    pub fn shadowed(&self) -> Vec<bool> {
        let ids = || 0..self.size() as u32;
        let added: FxHashSet<&[u8]> =
            ids().filter(|&id| self.kind(id) == Kind::Added).map(|id| self.bytes(id)).collect();
        // The lengths worth looking up, by first byte.
        let mut lengths = vec![BTreeSet::new(); 256];
        for bytes in added.iter().filter(|bytes| !bytes.is_empty()) {
            lengths[usize::from(bytes[0])].insert(bytes.len());
        }
        let opens_with_added = |rest: &[u8]| {
            lengths[usize::from(rest[0])]
                .range(..=rest.len())
                .any(|&len| added.contains(&rest[..len]))
        };
        let holds_added = |bytes: &[u8]| (0..bytes.len()).any(|at| opens_with_added(&bytes[at..]));
        let pieces = ids().filter(|&id| self.kind(id) == Kind::Piece).map(|id| self.bytes(id));
        let single: FxHashSet<&[u8]> = pieces.filter(|bytes| bytes.len() == 1).collect();
        let is_shadowed = |id| match self.kind(id) {
            Kind::Added => false,
            Kind::FallbackByte if single.contains(self.bytes(id)) => true,
            _ => holds_added(self.bytes(id)),
        };
        ids().map(is_shadowed).collect()
    }

    pub fn is_stop(&self, id: u32) -> bool {
        self.stops.contains(&id)
    }

    pub fn main_stop(&self) -> Option<u32> {
        self.stops.first().copied()
    }

    /// Where a completion ends: the first stop token that no text follows.
    ///
    /// Earlier ones are structure, as when BOS and EOS share an id. Later ones are padding.
    pub fn stop_position(&self, ids: &[u32]) -> Option<usize> {
        let is_text = |&id: &u32| !self.is_stop(id) && !self.bytes(id).is_empty();
        let text_end = ids.iter().rposition(is_text).map_or(0, |last| last + 1);
        (text_end..ids.len()).find(|&position| self.is_stop(ids[position]))
    }

    /// The text of `ids`. Bytes that form no character are dropped, never replaced.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.bytes(id)).copied().collect();
        bytes.utf8_chunks().map(|chunk| chunk.valid()).collect()
    }

    /// Whether every id has the same bytes in both.
    pub fn spells_like(&self, other: &Self) -> bool {
        (0..self.size().max(other.size()) as u32).all(|id| self.bytes(id) == other.bytes(id))
    }
}

#[cfg(test)]
impl Vocabulary {
    /// Id 0 is a stop token, id 1 is BOS, and `pieces` follow.
    pub(crate) fn of<Piece: AsRef<[u8]>>(pieces: &[Piece]) -> Self {
        let specials = [(Kind::Special, vec![]), (Kind::Special, vec![])];
        let pieces = pieces.iter().map(|piece| (Kind::Piece, piece.as_ref().to_vec()));
        Self::new(specials.into_iter().chain(pieces)).with_stops(&[0]).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decoding_joins_split_characters_and_drops_broken_ones() {
        let vocabulary = Vocabulary::of(&[&b"a"[..], b"\xe4\xb8", b"\xad"]);
        assert_eq!(vocabulary.decode(&[1, 2, 3, 4, 0]), "a中");
        assert_eq!(vocabulary.decode(&[3, 4, 4, 2, 3]), "中a");
    }

    #[test]
    fn added_tokens_shadow_pieces_and_pieces_shadow_fallback_bytes() {
        let tokens = [
            (Kind::Piece, "\n "),
            (Kind::Piece, "\n   "),
            (Kind::Piece, "  "),
            (Kind::Added, "  "),
            (Kind::FallbackByte, "1"),
            (Kind::FallbackByte, "2"),
            (Kind::Piece, "1"),
        ];
        let vocabulary = Vocabulary::new(tokens.map(|(kind, text)| (kind, text.into())));
        assert_eq!(vocabulary.shadowed(), [false, true, true, false, true, false, false]);
    }

    #[test]
    fn the_stop_is_the_first_after_the_text() {
        let vocabulary = Vocabulary::of(&["a"]);
        assert_eq!(vocabulary.stop_position(&[0, 2, 1, 0, 0]), Some(3));
        assert_eq!(vocabulary.stop_position(&[0, 2]), None);
    }

    #[test]
    fn padded_ids_are_valid_up_to_the_head_width() {
        let vocabulary = Vocabulary::of(&["a"]).with_head_width(8);
        assert_eq!(vocabulary.bytes(vocabulary.check(7).unwrap()), b"");
        assert!(vocabulary.check(8).unwrap_err().0.contains("id 8"));
        assert!(vocabulary.check(-100).unwrap_err().0.contains("id -100"));
    }
}
