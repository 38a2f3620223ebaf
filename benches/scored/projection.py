"""The projection matrix that TRL's X-Token losses need and TRL does not build."""

from pathlib import Path

import torch

from gold import Aligner

KEPT, DECAY = 4, 0.1


def write_projection(aligner: Aligner, path: Path) -> None:
    """A student token goes to its match, or else to the first teacher tokens of its text, ever less."""
    student, teacher = aligner.student.tokenizer, aligner.teacher.tokenizer
    texts = [student.decode([id]) for id in range(len(student))]
    targets = teacher(texts, add_special_tokens=False)["input_ids"]
    for student_id, teacher_id in aligner.matches.tolist():
        targets[student_id] = [teacher_id]
    indices = torch.tensor([(ids + [-1] * KEPT)[:KEPT] for ids in targets])
    weights = (indices >= 0) * DECAY ** torch.arange(KEPT)
    likelihoods = torch.nn.functional.normalize(weights, p=1, dim=1)
    torch.save({"indices": indices, "likelihoods": likelihoods}, path)
