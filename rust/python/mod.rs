//! The `gold._core` extension. It is private: the Python package wraps all of it.

mod kernels;
mod planner;
mod scores;
mod tail;
mod tokens;

use numpy::ndarray::Array2;
use numpy::{Element, IntoPyArray, PyArray2};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::Error;

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        PyValueError::new_err(error.0)
    }
}

/// Hands `rows` to NumPy without a copy.
fn table<T: Element, const COLUMNS: usize>(
    py: Python<'_>,
    rows: Vec<[T; COLUMNS]>,
) -> Bound<'_, PyArray2<T>> {
    Array2::from_shape_vec((rows.len(), COLUMNS), rows.into_flattened())
        .expect("the shape is the data's own")
        .into_pyarray(py)
}

#[pymodule]
mod _core {
    #[pymodule_export]
    use super::kernels::{Atoms, Kernel, row_statistics};
    #[pymodule_export]
    use super::planner::Planner;
    #[pymodule_export]
    use super::scores::parse_scores;
    #[pymodule_export]
    use super::tail::Tail;
    #[pymodule_export]
    use super::tokens::{Vocabulary, align, match_ids};
}
