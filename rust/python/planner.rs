//! The binding that plans `prefix` for the CUDA kernels.

use numpy::{IntoPyArray, PyArray1, PyArray2};
use pyo3::prelude::*;

use super::kernels::{Atoms, Indices, index_rows};
use super::table;
use crate::kernel::{self, PlannedChunk};

#[pyclass(frozen, module = "gold._core")]
pub struct Planner(kernel::Planner);

type Column<'py> = Bound<'py, PyArray1<i32>>;
type Table<'py> = Bound<'py, PyArray2<i32>>;
/// The fields of [`kernel::DevicePlan`], and of each [`PlannedChunk`].
type Planned<'py> =
    ((Column<'py>, Column<'py>, Table<'py>), Vec<(Table<'py>, Table<'py>, Column<'py>, usize)>);

#[pymethods]
impl Planner {
    #[new]
    fn new(atoms: &Atoms) -> Self {
        Self(kernel::Planner::new(atoms.0.clone()))
    }

    fn places<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<i64>> {
        PyArray1::from_iter(py, self.0.places().iter().map(|&place| place.into()))
    }

    fn plan<'py>(&self, py: Python<'py>, chunks: Vec<Indices<'py>>) -> PyResult<Planned<'py>> {
        let (mut plan, mut planned) = (self.0.start(), Vec::new());
        for chunk in chunks {
            let ids = [chunk.student_ids.as_slice()?, chunk.teacher_ids.as_slice()?];
            let (groups, continues) = (index_rows(&chunk.groups)?, chunk.continues.as_slice()?);
            let PlannedChunk { terms, rows, group_bounds, scratch } =
                py.detach(|| plan.add(ids, &groups, continues))?;
            planned.push((
                table(py, terms),
                table(py, rows),
                group_bounds.into_pyarray(py),
                scratch,
            ));
        }
        let kernel::DevicePlan { places, bounds, entries, .. } = plan;
        Ok(((places.into_pyarray(py), bounds.into_pyarray(py), table(py, entries)), planned))
    }
}
