//! Bindings for vocabularies, matches and alignment.

use numpy::{IntoPyArray, PyArray1, PyArray2, PyArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyList, PySequence};

use super::table;
use crate::align::{RowAlignment, TOKENS_PER_THREAD};
use crate::error::Result;
use crate::vocabulary::{self, Kind};
use crate::{matches, parallel, tokenizer_json};

#[pyclass(frozen, module = "gold._core")]
pub struct Vocabulary {
    pub(super) inner: vocabulary::Vocabulary,
    /// The constructor's arguments, for pickle.
    source: (String, Vec<i64>, Option<usize>, Option<Markers>),
}

/// New spellings by id, and the bytes that end reasoning.
type Markers = (Vec<(u32, Vec<u8>)>, Vec<u8>);

#[pymethods]
impl Vocabulary {
    #[new]
    #[pyo3(signature = (json, stop_ids, head_width, markers=None))]
    fn new(
        py: Python<'_>,
        json: String,
        stop_ids: Vec<i64>,
        head_width: Option<usize>,
        markers: Option<Markers>,
    ) -> PyResult<Self> {
        let mut inner = py.detach(|| tokenizer_json::parse(&json))?;
        if let Some(width) = head_width {
            inner = inner.with_head_width(width);
        }
        if let Some((spellings, closing)) = &markers {
            inner = inner.with_markers(spellings, closing);
        }
        let inner = inner.with_stops(&stop_ids)?;
        Ok(Self { inner, source: (json, stop_ids, head_width, markers) })
    }

    fn __getnewargs__(&self) -> (&str, &[i64], Option<usize>, Option<Markers>) {
        (&self.source.0, &self.source.1, self.source.2, self.source.3.clone())
    }

    fn __len__(&self) -> usize {
        self.inner.size()
    }

    fn token_bytes(&self, id: i64) -> PyResult<&[u8]> {
        Ok(self.inner.bytes(self.inner.check(id)?))
    }

    fn special_ids(&self) -> Vec<u32> {
        (0..self.inner.size() as u32).filter(|&id| self.inner.kind(id) == Kind::Special).collect()
    }

    fn byte_lengths<'py>(
        &self,
        py: Python<'py>,
        ids: Vec<i64>,
    ) -> PyResult<Bound<'py, PyArray1<i64>>> {
        let lengths = ids.into_iter().map(|id| Ok(self.token_bytes(id)?.len() as i64));
        Ok(lengths.collect::<PyResult<Vec<_>>>()?.into_pyarray(py))
    }

    fn decode(&self, ids: Vec<i64>) -> PyResult<String> {
        let ids: Result<Vec<u32>> = ids.into_iter().map(|id| self.inner.check(id)).collect();
        Ok(self.inner.decode(&ids?))
    }

    fn spells_like(&self, other: &Self) -> bool {
        self.inner.spells_like(&other.inner)
    }
}

#[pyfunction]
pub fn match_ids<'py>(
    py: Python<'py>,
    student: &Vocabulary,
    teacher: &Vocabulary,
) -> Bound<'py, PyArray2<i64>> {
    let pairs = py.detach(|| matches::match_ids(&student.inner, &teacher.inner));
    table(py, pairs.into_iter().map(|pair| pair.map(i64::from)).collect())
}

/// The fields of `gold.Alignment`: spans, offsets, stopped and left_out.
type AlignmentArrays<'py> = (
    Bound<'py, PyArray2<i64>>,
    Bound<'py, PyArray2<i64>>,
    Bound<'py, PyArray1<bool>>,
    Bound<'py, PyArray2<i64>>,
);

#[pyfunction]
pub fn align<'py>(
    py: Python<'py>,
    student: &Vocabulary,
    teacher: &Vocabulary,
    student_ids: &Bound<'py, PyAny>,
    teacher_ids: &Bound<'py, PyAny>,
    threads: usize,
) -> PyResult<AlignmentArrays<'py>> {
    let held = [id_rows(student_ids, "student_ids")?, id_rows(teacher_ids, "teacher_ids")?];
    let student_rows = held[0].iter().map(Row::ids).collect::<PyResult<Vec<_>>>()?;
    let teacher_rows = held[1].iter().map(Row::ids).collect::<PyResult<Vec<_>>>()?;
    let (spans, offsets, stopped, left_out) = py.detach(|| {
        let rows = crate::align::align_batch(
            &student.inner,
            &teacher.inner,
            &student_rows,
            &teacher_rows,
            threads,
        )?;
        let mut offsets = vec![[0; 3]];
        for (index, row) in rows.iter().enumerate() {
            let lengths = [row.groups.len(), student_rows[index].len(), teacher_rows[index].len()];
            offsets.push(std::array::from_fn(|i| offsets[index][i] + lengths[i] as i64));
        }
        let spans = flatten(&rows, &offsets, threads);
        let stopped = Vec::from_iter(rows.iter().map(|row| row.stopped));
        let left_out =
            Vec::from_iter(rows.iter().map(|row| row.left_out.map(|count| count as i64)));
        Result::Ok((spans, offsets, stopped, left_out))
    })?;
    Ok((
        table::<i64, 4>(py, spans),
        table(py, offsets),
        stopped.into_pyarray(py),
        table(py, left_out),
    ))
}

/// Every row's groups, as positions in the rows laid end to end.
fn flatten(rows: &[RowAlignment], offsets: &[[i64; 3]], threads: usize) -> Vec<[i64; 4]> {
    // Zeroed memory is not touched until it is written, and that is most of the cost.
    let mut spans = vec![[0; 4]; offsets[rows.len()][0] as usize];
    let threads = threads.min(spans.len() / TOKENS_PER_THREAD);
    let mut rest = &mut spans[..];
    let shares = rows.iter().map(|row| rest.split_off_mut(..row.groups.len()).unwrap_or_default());
    let tasks = Vec::from_iter(shares.zip(rows).zip(offsets));
    parallel::map(
        threads,
        tasks,
        || (),
        |_, ((share, row), &[_, student, teacher])| {
            let starts = [student, student, teacher, teacher];
            for (span, group) in share.iter_mut().zip(&row.groups) {
                *span = std::array::from_fn(|i| starts[i] + group[i] as i64);
            }
        },
    );
    spans
}

enum Row<'py> {
    Array(Bound<'py, PyArray1<i64>>),
    Copied(Vec<i64>),
}

impl Row<'_> {
    fn ids(&self) -> PyResult<&[i64]> {
        match self {
            // SAFETY: it is only read, and no Rust code holds the caller's ids mutably. A checked borrow
            // would take quadratic time over the rows of one array.
            Self::Array(ids) => Ok(unsafe { ids.as_slice() }?),
            Self::Copied(ids) => Ok(ids),
        }
    }
}

fn id_rows<'py>(batch: &Bound<'py, PyAny>, name: &str) -> PyResult<Vec<Row<'py>>> {
    let mut rows = Vec::new();
    for (index, row) in batch.try_iter()?.enumerate() {
        let row = match row?.cast_into::<PyArray1<i64>>() {
            Ok(ids) => {
                rows.push(Row::Array(ids));
                continue;
            }
            Err(other) => other.into_inner(),
        };
        let list = match row.cast_into::<PyList>() {
            Ok(list) => list,
            Err(other) => other.into_inner().cast_into::<PySequence>()?.to_list()?,
        };
        let mut ids = Vec::with_capacity(list.len());
        for id in list.iter() {
            let Ok(value) = id.extract::<i64>() else {
                let message = format!("{name}[{index}][{}] is {id:?}, not a token id", ids.len());
                return Err(match id.is_instance_of::<PyInt>() {
                    true => PyValueError::new_err(message),
                    false => PyTypeError::new_err(message),
                });
            };
            ids.push(value);
        }
        rows.push(Row::Copied(ids));
    }
    Ok(rows)
}
