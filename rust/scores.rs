//! Reads a teacher's scores from the JSON that vLLM answers with, which runs to megabytes a batch.

use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

/// Of either of vLLM's endpoints: one gives the scores beside the choices, and the other in each.
#[derive(Deserialize)]
pub struct Answer {
    pub choices: Vec<Choice>,
    pub prompt_logprobs: Option<Scores>,
}

#[derive(Deserialize)]
pub struct Choice {
    #[serde(default)]
    pub index: usize,
    pub finish_reason: Option<String>,
    pub prompt_logprobs: Option<Scores>,
}

/// The entries of all positions of a text, end to end.
#[derive(Debug, Default, PartialEq)]
pub struct Scores {
    /// How many each position has. One that was not scored has none.
    pub lengths: Vec<i64>,
    pub ids: Vec<i64>,
    pub log_probabilities: Vec<f32>,
}

#[derive(Deserialize)]
struct Entry {
    /// JSON has no NaN, so a server writes null.
    logprob: Option<f32>,
}

impl<'de> Deserialize<'de> for Scores {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Scores::default())
    }
}

impl<'de> Visitor<'de> for Scores {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list with the scores of each position")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut positions: A) -> Result<Self, A::Error> {
        while let Some(length) = positions.next_element_seed(Position(&mut self))? {
            self.lengths.push(length);
        }
        Ok(self)
    }
}

/// Appends one position's entries, and gives their number.
struct Position<'a>(&'a mut Scores);

impl<'de> DeserializeSeed<'de> for Position<'_> {
    type Value = i64;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<i64, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Position<'_> {
    type Value = i64;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("null, or a map from ids to their scores")
    }

    fn visit_unit<E>(self) -> Result<i64, E> {
        Ok(0)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<i64, A::Error> {
        let mut length = 0;
        while let Some((id, entry)) = entries.next_entry::<u32, Entry>()? {
            self.0.ids.push(id.into());
            self.0.log_probabilities.push(entry.logprob.unwrap_or(f32::NAN));
            length += 1;
        }
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_are_laid_end_to_end_and_other_fields_are_passed_over() {
        let json = r#"{"id": "a", "choices": [{"index": 1, "text": "}", "prompt_logprobs": [null,
            {"7": {"logprob": -0.5, "rank": 1, "decoded_token": "\"\ud83d"}, "3": {"logprob": -2}},
            {"9": {"logprob": -1e-3}}]}]}"#;
        let answer: Answer = serde_json::from_str(json).unwrap();
        let expected = Scores {
            lengths: vec![0, 2, 1],
            ids: vec![7, 3, 9],
            log_probabilities: vec![-0.5, -2.0, -1e-3],
        };
        assert_eq!(answer.choices[0].index, 1);
        assert_eq!(answer.choices[0].prompt_logprobs, Some(expected));
    }

    #[test]
    fn scores_of_another_shape_are_refused() {
        for scores in [r#"[-0.5]"#, r#"[{"the": {"logprob": 0}}]"#, r#"[{"-1": {"logprob": 0}}]"#] {
            let json = format!(r#"{{"choices": [], "prompt_logprobs": {scores}}}"#);
            assert!(serde_json::from_str::<Answer>(&json).is_err(), "{scores}");
        }
    }
}
