//! The binding that parses a server's scores while other Python threads run.

use numpy::{IntoPyArray, PyArray1};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::scores::{Answer, Scores};

/// The fields of [`Scores`].
type Arrays<'py> =
    (Bound<'py, PyArray1<i64>>, Bound<'py, PyArray1<i64>>, Bound<'py, PyArray1<f32>>);

/// Each choice's finish reason and scores, in the order of the prompts.
///
/// Raises `TypeError` for JSON of another shape, and `ValueError` for what is not JSON.
#[pyfunction]
pub fn parse_scores<'py>(
    py: Python<'py>,
    json: &[u8],
) -> PyResult<Vec<(Option<String>, Option<Arrays<'py>>)>> {
    let parsed = py.detach(|| serde_json::from_slice(json));
    let Answer { mut choices, mut prompt_logprobs } =
        parsed.map_err(|error| match error.is_data() {
            true => PyTypeError::new_err(error.to_string()),
            false => PyValueError::new_err(error.to_string()),
        })?;
    choices.sort_by_key(|choice| choice.index);
    let arrays = |Scores { lengths, ids, log_probabilities }| {
        (lengths.into_pyarray(py), ids.into_pyarray(py), log_probabilities.into_pyarray(py))
    };
    Ok(Vec::from_iter(choices.into_iter().map(|choice| {
        let scores = choice.prompt_logprobs.or_else(|| prompt_logprobs.take());
        (choice.finish_reason, scores.map(arrays))
    })))
}
