//! Reads a [`Vocabulary`] from the JSON of a Hugging Face `tokenizers` tokenizer.

use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::error::{Error, Result, ensure};
use crate::vocabulary::{Kind, Vocabulary};

/// Far above any real vocabulary, and low enough that a stray id cannot exhaust memory.
const MAX_ID: u32 = 1 << 24;

#[derive(Deserialize)]
struct Tokenizer<'a> {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    decoder: Value,
    #[serde(borrow)]
    model: Model<'a>,
}

#[derive(Deserialize)]
struct AddedToken {
    id: u32,
    content: String,
    #[serde(default)]
    special: bool,
}

#[derive(Deserialize)]
struct Model<'a> {
    #[serde(borrow)]
    vocab: &'a RawValue,
    unk_token: Option<String>,
    unk_id: Option<u32>,
    byte_fallback: Option<bool>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

/// How a tokenizer writes bytes as the strings in its vocabulary.
enum Spelling {
    /// GPT-2's alphabet of one printable character per byte.
    ByteLevel,
    /// Plain text, in which `space` stands for a space.
    Text { space: String, byte_fallback: bool },
}

pub fn parse(json: &str) -> Result<Vocabulary> {
    let tokenizer: Tokenizer = serde_json::from_str(json)
        .map_err(|error| Error(format!("its JSON cannot be read: {error}")))?;
    let spelling = Spelling::detect(&tokenizer)?;
    let model = &tokenizer.model;

    let mut tokens = Vec::new();
    let mut unknown = model.unk_id;
    for (piece, id) in model.pieces()? {
        if model.unk_token.as_ref() == Some(&piece) {
            unknown = Some(id);
        }
        *slot(&mut tokens, id, &piece)? = spelling.read(&piece, Kind::Piece);
    }
    for added in &tokenizer.added_tokens {
        *slot(&mut tokens, added.id, &added.content)? = match added.special {
            true => (Kind::Special, Vec::new()),
            false => spelling.read(&added.content, Kind::Added),
        };
    }
    if let Some(token) = unknown.and_then(|id| tokens.get_mut(id as usize)) {
        token.0 = Kind::Unknown;
    }
    let spells_text =
        |(kind, bytes): &(Kind, Vec<u8>)| *kind > Kind::Special && !bytes.trim_ascii().is_empty();
    ensure!(tokens.iter().any(spells_text), "none of its {} tokens spells any text", tokens.len());
    Ok(Vocabulary::new(tokens))
}

fn slot<'a>(
    tokens: &'a mut Vec<(Kind, Vec<u8>)>,
    id: u32,
    piece: &str,
) -> Result<&'a mut (Kind, Vec<u8>)> {
    ensure!(id < MAX_ID, "its token {piece:?} has id {id}, and the limit is {MAX_ID}");
    if tokens.len() <= id as usize {
        tokens.resize(id as usize + 1, (Kind::Unknown, Vec::new()));
    }
    Ok(&mut tokens[id as usize])
}

impl Model<'_> {
    /// Unigram lists `[piece, score]` in id order. The other models map pieces to ids.
    fn pieces(&self) -> Result<Vec<(String, u32)>> {
        let json = self.vocab.get();
        if json.starts_with('[') {
            serde_json::from_str::<Vec<(String, f64)>>(json)
                .map(|scored| scored.into_iter().map(|(piece, _)| piece).zip(0..).collect())
        } else {
            serde_json::from_str::<FxHashMap<String, u32>>(json).map(Vec::from_iter)
        }
        .map_err(|error| Error(format!("its model.vocab cannot be read: {error}")))
    }
}

impl Spelling {
    fn detect(tokenizer: &Tokenizer) -> Result<Self> {
        let model = &tokenizer.model;
        let markers = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
        for marker in markers.into_iter().flatten() {
            ensure!(
                marker.is_empty(),
                "it marks word pieces with {marker:?} and discards the whitespace between words, \
                 so its tokens do not spell the text"
            );
        }
        let mut steps = Vec::new();
        for stage in [&tokenizer.decoder, &tokenizer.pre_tokenizer, &tokenizer.normalizer] {
            collect_steps(stage, &mut steps);
        }
        let has = |name: &str| steps.iter().any(|step| step["type"] == name);
        if has("ByteLevel") {
            return Ok(Self::ByteLevel);
        }
        let space = steps.iter().find_map(|step| space_marker(step));
        for splitter in ["Whitespace", "WhitespaceSplit", "BertPreTokenizer"] {
            ensure!(
                space.is_some() || !has(splitter),
                "its {splitter} pre-tokenizer discards whitespace, so its tokens do not spell the text"
            );
        }
        Ok(Self::Text {
            space: space.unwrap_or(" ").to_owned(),
            byte_fallback: model.byte_fallback == Some(true) || has("ByteFallback"),
        })
    }

    fn read(&self, piece: &str, kind: Kind) -> (Kind, Vec<u8>) {
        match self {
            Self::ByteLevel if kind == Kind::Added => (kind, piece.into()),
            Self::ByteLevel => {
                let bytes: Option<Vec<u8>> = piece.chars().map(alphabet_byte).collect();
                (kind, bytes.unwrap_or_else(|| piece.into()))
            }
            Self::Text { space, byte_fallback } => match fallback_byte(piece) {
                Some(byte) if *byte_fallback => (Kind::FallbackByte, vec![byte]),
                _ => (kind, piece.replace(space, " ").into()),
            },
        }
    }
}

/// Flattens nested `Sequence` steps.
fn collect_steps<'a>(stage: &'a Value, steps: &mut Vec<&'a Value>) {
    steps.push(stage);
    for key in ["decoders", "pretokenizers", "normalizers"] {
        for step in stage[key].as_array().into_iter().flatten() {
            collect_steps(step, steps);
        }
    }
}

/// The string that this step writes for a space, or turns back into one.
fn space_marker(step: &Value) -> Option<&str> {
    let marker = match step["type"].as_str()? {
        "Metaspace" => step["replacement"].as_str(),
        "Replace" => match (step["pattern"]["String"].as_str()?, step["content"].as_str()?) {
            (marker, " ") | (" ", marker) => Some(marker),
            _ => None,
        },
        _ => None,
    };
    marker.filter(|marker| !marker.trim().is_empty())
}

fn fallback_byte(piece: &str) -> Option<u8> {
    let digits = piece.strip_prefix("<0x")?.strip_suffix('>')?;
    let is_byte = digits.len() == 2 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    u8::from_str_radix(digits, 16).ok().filter(|_| is_byte)
}

/// Printable Latin-1 characters stand for themselves, and U+0100 onwards for the rest in order.
fn alphabet_byte(character: char) -> Option<u8> {
    let byte = match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    Some(byte as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spellings(json: &str) -> Vec<Vec<u8>> {
        let vocabulary = parse(json).unwrap();
        (0..vocabulary.size() as u32).map(|id| vocabulary.bytes(id).to_vec()).collect()
    }

    #[test]
    fn the_alphabet_covers_each_byte_once() {
        let mut bytes: Vec<u8> = ('\0'..'\u{400}').filter_map(alphabet_byte).collect();
        bytes.sort_unstable();
        assert_eq!(bytes, (0..=255).collect::<Vec<u8>>());
    }

    #[test]
    fn byte_level_pieces_are_inverted_and_added_tokens_are_literal() {
        let json = r#"{"decoder": {"type": "ByteLevel"},
            "added_tokens": [{"id": 2, "content": "é"}, {"id": 4, "content": "<s>", "special": true}],
            "model": {"vocab": {"Ġthe": 0, "é": 1}}}"#;
        assert_eq!(spellings(json), [&b" the"[..], b"\xe9", "é".as_bytes(), b"", b""]);
    }

    #[test]
    fn hex_pieces_are_bytes_only_under_byte_fallback() {
        let json = r#"{"pre_tokenizer": {"type": "Metaspace", "replacement": "▁"}, "model":
            {"unk_id": 0, "byte_fallback": true, "vocab": [["?", 0], ["▁a▁", 0], ["<0x0A>", 0]]}}"#;
        assert_eq!(spellings(json), [&b""[..], b" a ", b"\n"]);
        assert_eq!(spellings(&json.replace("true", "false"))[2], b"<0x0A>");
    }

    #[test]
    fn unusable_json_is_refused_with_the_value() {
        for (json, cause) in [
            ("{", "EOF"),
            ("{}", "model"),
            (r#"{"model": {"vocab": 7}}"#, "`7`"),
            (r#"{"model": {"vocab": {"a": -1}}}"#, "-1"),
            (r#"{"model": {"vocab": {"a": 4000000000}}}"#, "4000000000"),
            (r#"{"model": {"vocab": {}}}"#, "0 tokens"),
            (r#"{"model": {"vocab": {"a": 0}, "end_of_word_suffix": "</w>"}}"#, "</w>"),
            (r#"{"pre_tokenizer": {"type": "Whitespace"}, "model": {"vocab": {}}}"#, "Whitespace"),
        ] {
            let message = parse(json).unwrap_err().0;
            assert!(message.contains(cause), "{message}");
        }
    }
}
