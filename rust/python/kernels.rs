//! Bindings for the loss kernels.

use numpy::{
    Element, IntoPyArray, PyArray1, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray2,
    PyUntypedArrayMethods,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::kernel::{Chunk, MergedLoss, Pairing, Real, Scores, Tokens};

#[pyclass(frozen, module = "gold._core")]
pub struct Kernel(MergedLoss);

#[derive(FromPyObject)]
enum Logits<'py> {
    Single(PyReadwriteArray2<'py, f32>, PyReadonlyArray2<'py, f32>),
    Double(PyReadwriteArray2<'py, f64>, PyReadonlyArray2<'py, f64>),
}

/// The attributes of `gold.loss.chunks.Chunk` that a kernel reads.
#[derive(FromPyObject)]
struct Indices<'py> {
    student_ids: PyReadonlyArray1<'py, i64>,
    teacher_ids: PyReadonlyArray1<'py, i64>,
    groups: PyReadonlyArray2<'py, i64>,
    group_weights: PyReadonlyArray1<'py, f64>,
    token_weights: PyReadonlyArray1<'py, f64>,
}

#[pymethods]
impl Kernel {
    #[staticmethod]
    fn jsd(widths: [usize; 2], temperatures: [f64; 2], beta: f64) -> Self {
        Self(MergedLoss { pairing: Pairing::by_id(widths), beta, temperatures, bayesian: false })
    }

    /// With no matches, this is `uld`.
    #[staticmethod]
    fn hybrid(
        widths: [usize; 2],
        temperatures: [f64; 2],
        beta: f64,
        matches: PyReadonlyArray2<'_, i64>,
        weights: [f64; 2],
        bayesian: bool,
    ) -> PyResult<Self> {
        let pairing = Pairing::by_matches(widths, &index_rows(&matches)?, weights)?;
        Ok(Self(MergedLoss { pairing, beta, temperatures, bayesian }))
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        logits: Logits<'py>,
        chunk: Indices<'py>,
        needs_gradient: bool,
        threads: usize,
    ) -> PyResult<[Bound<'py, PyArray1<f64>>; 2]> {
        let scores = match logits {
            Logits::Single(ours, theirs) => {
                self.score(ours, theirs, chunk, needs_gradient, threads)
            }
            Logits::Double(ours, theirs) => {
                self.score(ours, theirs, chunk, needs_gradient, threads)
            }
        }?;
        Ok([scores.terms, scores.student_surprisals].map(|values| values.into_pyarray(py)))
    }
}

impl Kernel {
    fn score<T: Real + Element>(
        &self,
        mut student: PyReadwriteArray2<'_, T>,
        teacher: PyReadonlyArray2<'_, T>,
        indices: Indices<'_>,
        needs_gradient: bool,
        threads: usize,
    ) -> PyResult<Scores> {
        if !(student.is_c_contiguous() && teacher.is_c_contiguous()) {
            return Err(PyValueError::new_err("logits must be contiguous in row order"));
        }
        let chunk = Chunk {
            student: Tokens {
                width: student.shape()[1],
                logits: student.as_slice_mut()?,
                ids: indices.student_ids.as_slice()?,
            },
            teacher: Tokens {
                width: teacher.shape()[1],
                logits: teacher.as_slice()?,
                ids: indices.teacher_ids.as_slice()?,
            },
            groups: &index_rows(&indices.groups)?,
            group_weights: indices.group_weights.as_slice()?,
            token_weights: indices.token_weights.as_slice()?,
            needs_gradient,
        };
        Ok(teacher.py().detach(|| self.0.run(chunk, threads))?)
    }
}

fn index_rows<const COLUMNS: usize>(
    array: &PyReadonlyArray2<'_, i64>,
) -> PyResult<Vec<[usize; COLUMNS]>> {
    let array = array.as_array();
    if array.ncols() != COLUMNS || array.iter().any(|&index| index < 0) {
        return Err(PyValueError::new_err(format!("expected rows of {COLUMNS} indices: {array}")));
    }
    Ok(array.rows().into_iter().map(|row| std::array::from_fn(|i| row[i] as usize)).collect())
}
