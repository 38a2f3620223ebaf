//! The binding that fills in a teacher's top-k rows.

use numpy::{
    Element, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray2, PyUntypedArrayMethods,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::kernel::{self, Listed, Real};

#[pyclass(frozen, module = "gold._core")]
pub struct Tail {
    carriers: Vec<i32>,
    owners: Vec<i32>,
    temperatures: [f64; 2],
}

/// The student's logits, the listed log-probabilities, the tails, and the rows to write.
type Arrays<'py, T> = (
    PyReadonlyArray2<'py, T>,
    PyReadonlyArray2<'py, T>,
    PyReadonlyArray1<'py, T>,
    PyReadwriteArray2<'py, T>,
);

#[derive(FromPyObject)]
enum Floats<'py> {
    Single(Arrays<'py, f32>),
    Double(Arrays<'py, f64>),
}

#[pymethods]
impl Tail {
    #[classattr]
    const FLOOR: f64 = kernel::TAIL_FLOOR;

    #[new]
    fn new(carriers: Vec<i32>, owners: Vec<i32>, temperatures: [f64; 2]) -> Self {
        Self { carriers, owners, temperatures }
    }

    /// `student_rows` has the student's row for each of the teacher's, or -1.
    fn fill(
        &self,
        floats: Floats<'_>,
        ids: PyReadonlyArray2<'_, i64>,
        student_rows: Vec<i64>,
        threads: usize,
    ) -> PyResult<()> {
        match floats {
            Floats::Single(arrays) => self.run(arrays, &ids, &student_rows, threads),
            Floats::Double(arrays) => self.run(arrays, &ids, &student_rows, threads),
        }
    }
}

impl Tail {
    fn run<T: Real + Element>(
        &self,
        (student, logs, tails, mut dense): Arrays<'_, T>,
        ids: &PyReadonlyArray2<'_, i64>,
        student_rows: &[i64],
        threads: usize,
    ) -> PyResult<()> {
        if !(student.is_c_contiguous() && logs.is_c_contiguous() && ids.is_c_contiguous()) {
            return Err(PyValueError::new_err("arrays must be contiguous in row order"));
        }
        let logits = Vec::from_iter(student.as_slice()?.chunks(student.shape()[1].max(1)));
        let entries = ids.as_slice()?.chunks(ids.shape()[1].max(1));
        let rows = entries
            .zip(logs.as_slice()?.chunks(logs.shape()[1].max(1)))
            .zip(tails.as_slice()?.iter().zip(student_rows))
            .map(|((ids, log_probabilities), (&log_tail, &row))| {
                let student = logits.get(row as usize).copied();
                Listed { ids, log_probabilities, log_tail, student }
            })
            .collect();
        let Self { carriers, owners, temperatures } = self;
        let tail = kernel::Tail { carriers, owners, temperatures: *temperatures };
        let dense = dense.as_slice_mut()?;
        Ok(ids.py().detach(|| tail.fill(rows, dense, threads))?)
    }
}
