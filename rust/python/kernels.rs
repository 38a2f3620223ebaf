//! Bindings for the loss kernels.

use std::sync::Arc;

use numpy::{
    Element, PyArray1, PyArray2, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray2,
    PyUntypedArrayMethods,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::table;
use super::tokens::Vocabulary;
use crate::atoms;
use crate::kernel::{self, Chunk, MergedLoss, Pairing, PrefixLoss, Real, Terms, Tokens};
use crate::walk::{self, Branch};

#[pyclass(frozen, module = "gold._core")]
pub struct Atoms(pub(super) Arc<atoms::Atoms>);

#[pyclass(frozen, module = "gold._core")]
pub struct Kernel(Loss);

enum Loss {
    Merged(MergedLoss),
    Prefix(PrefixLoss),
}

#[derive(FromPyObject)]
pub enum Rows<'py> {
    Single(PyReadonlyArray2<'py, f32>),
    Double(PyReadonlyArray2<'py, f64>),
}

#[derive(FromPyObject)]
enum Logits<'py> {
    Single(PyReadwriteArray2<'py, f32>, PyReadonlyArray2<'py, f32>),
    Double(PyReadwriteArray2<'py, f64>, PyReadonlyArray2<'py, f64>),
}

/// The attributes of `gold.loss.chunks.Chunk` that a kernel reads.
#[derive(FromPyObject)]
pub(super) struct Indices<'py> {
    pub student_ids: PyReadonlyArray1<'py, i64>,
    pub teacher_ids: PyReadonlyArray1<'py, i64>,
    pub groups: PyReadonlyArray2<'py, i64>,
    pub continues: PyReadonlyArray1<'py, bool>,
    group_weights: PyReadonlyArray1<'py, f64>,
    token_weights: PyReadonlyArray1<'py, f64>,
}

/// One side of a walk: `[following row or -1, atom]` for each term, and `[term, row, id, next atom]`
/// for each of its branches.
type WalkedSide<'py> = (Bound<'py, PyArray2<i64>>, Bound<'py, PyArray2<i64>>);

#[pymethods]
impl Atoms {
    #[classattr]
    const LOOK_BACK: usize = walk::LOOK_BACK;
    #[classattr]
    const LOG_FLOOR: f64 = kernel::LOG_FLOOR;

    #[new]
    fn new(
        py: Python<'_>,
        student: &Vocabulary,
        teacher: &Vocabulary,
        widths: [usize; 2],
        whole_indents: [bool; 2],
    ) -> Self {
        Self(Arc::new(
            py.detach(|| {
                atoms::Atoms::new([&student.inner, &teacher.inner], widths, whole_indents)
            }),
        ))
    }

    #[getter]
    fn classes(&self) -> usize {
        self.0.classes
    }

    fn first_atoms<'py>(&self, py: Python<'py>) -> [Bound<'py, PyArray1<i64>>; 2] {
        let tables = self.0.tables.each_ref();
        tables
            .map(|table| PyArray1::from_iter(py, table.first_atoms.iter().map(|&atom| atom.into())))
    }

    /// Each term's `[group, depth]`, and both sides.
    fn walk<'py>(
        &self,
        py: Python<'py>,
        chunk: Indices<'py>,
    ) -> PyResult<(Bound<'py, PyArray2<i64>>, [WalkedSide<'py>; 2])> {
        let ids = [chunk.student_ids.as_slice()?, chunk.teacher_ids.as_slice()?];
        let (groups, continues) = (index_rows(&chunk.groups)?, chunk.continues.as_slice()?);
        kernel::check_groups(ids, self.0.widths(), &groups, continues)?;
        let terms = walk::walk(&self.0, ids, &groups, continues);
        let side = |side: usize| {
            let (mut positions, mut branches) = (Vec::new(), Vec::new());
            for (position, term) in terms.iter().map(|term| &term.sides[side]).zip(0..) {
                positions
                    .push([position.following.map_or(-1, |row| row as i64), position.atom.into()]);
                let entry = |of: &Branch| [term, of.row.into(), of.id.into(), of.atom.into()];
                branches.extend(position.branches.iter().map(entry));
            }
            (table(py, positions), table(py, branches))
        };
        let places = terms.iter().map(|term| [term.group as i64, term.depth as i64]).collect();
        Ok((table(py, places), [0, 1].map(side)))
    }
}

#[pymethods]
impl Kernel {
    #[staticmethod]
    fn jsd(
        widths: [usize; 2],
        temperatures: [f64; 2],
        beta: f64,
        stops: Option<[usize; 2]>,
    ) -> PyResult<Self> {
        let pairing = Pairing::by_id(widths, stops)?;
        Ok(Self(Loss::Merged(MergedLoss { pairing, beta, temperatures, bayesian: false })))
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
        Ok(Self(Loss::Merged(MergedLoss { pairing, beta, temperatures, bayesian })))
    }

    #[staticmethod]
    fn prefix(atoms: &Atoms, temperatures: [f64; 2], beta: f64) -> Self {
        Self(Loss::Prefix(PrefixLoss::new(atoms.0.clone(), beta, temperatures)))
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        logits: Logits<'py>,
        chunk: Indices<'py>,
        needs_gradient: bool,
        threads: usize,
    ) -> PyResult<Bound<'py, PyArray2<f64>>> {
        let terms = match logits {
            Logits::Single(student_logits, teacher_logits) => {
                self.score(student_logits, teacher_logits, chunk, needs_gradient, threads)
            }
            Logits::Double(student_logits, teacher_logits) => {
                self.score(student_logits, teacher_logits, chunk, needs_gradient, threads)
            }
        }?;
        Ok(table(py, terms))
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
    ) -> PyResult<Terms> {
        let width = tokens(&student, &indices.student_ids)?.width;
        let chunk = Chunk {
            student: Tokens {
                width,
                logits: student.as_slice_mut()?,
                ids: indices.student_ids.as_slice()?,
            },
            teacher: tokens(&teacher, &indices.teacher_ids)?,
            groups: &index_rows(&indices.groups)?,
            continues: indices.continues.as_slice()?,
            group_weights: indices.group_weights.as_slice()?,
            token_weights: indices.token_weights.as_slice()?,
            needs_gradient,
        };
        Ok(teacher.py().detach(|| match &self.0 {
            Loss::Merged(loss) => loss.run(chunk, threads),
            Loss::Prefix(loss) => loss.run(chunk, threads),
        })?)
    }
}

#[pyfunction]
pub fn row_statistics<'py>(
    py: Python<'py>,
    logits: Rows<'py>,
    ids: PyReadonlyArray1<'py, i64>,
    matched: PyReadonlyArray1<'py, bool>,
    threads: usize,
) -> PyResult<Bound<'py, PyArray2<f64>>> {
    fn run<T: Real>(
        py: Python<'_>,
        rows: Tokens<&[T]>,
        matched: &[bool],
        threads: usize,
    ) -> PyResult<Vec<[f64; 3]>> {
        Ok(py.detach(|| kernel::row_statistics(&rows, matched, threads))?)
    }
    let statistics = match logits {
        Rows::Single(logits) => run(py, tokens(&logits, &ids)?, matched.as_slice()?, threads),
        Rows::Double(logits) => run(py, tokens(&logits, &ids)?, matched.as_slice()?, threads),
    }?;
    Ok(table(py, statistics))
}

fn tokens<'a, T: Element>(
    logits: &'a PyReadonlyArray2<'_, T>,
    ids: &'a PyReadonlyArray1<'_, i64>,
) -> PyResult<Tokens<'a, &'a [T]>> {
    if !logits.is_c_contiguous() {
        return Err(PyValueError::new_err("logits must be contiguous in row order"));
    }
    Ok(Tokens { logits: logits.as_slice()?, width: logits.shape()[1], ids: ids.as_slice()? })
}

pub(super) fn index_rows<const COLUMNS: usize>(
    array: &PyReadonlyArray2<'_, i64>,
) -> PyResult<Vec<[usize; COLUMNS]>> {
    let array = array.as_array();
    let flat = array.as_standard_layout();
    let flat = flat.as_slice().expect("the layout is standard");
    if array.ncols() != COLUMNS || flat.iter().any(|&index| index < 0) {
        return Err(PyValueError::new_err(format!("expected rows of {COLUMNS} indices: {array}")));
    }
    Ok(flat.as_chunks().0.iter().map(|row| row.map(|index| index as usize)).collect())
}
