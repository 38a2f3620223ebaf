from unittest.mock import patch

from gold import GOLDConfig
from gold.teachers.resolve import TeacherSpec, load_teacher
from proving import proves
from support import losses, tiny_model


@proves("shard_teacher")
def test_a_teacher_is_split_when_asked(teacher, tmp_path):
    """tests/distributed has the splitting itself."""
    args = GOLDConfig(str(tmp_path), use_cpu=True, shard_teacher=True)
    with (
        patch.object(GOLDConfig, "world_size", 2),
        patch("gold.models.sharding._fully_shard") as shard,
    ):
        loaded = load_teacher(TeacherSpec(None, args, teacher), tiny_model("bytes"), None, True, False)
    shard.assert_called_once_with(loaded.model, args.device)


def test_a_trainers_teacher_can_be_replaced(make_trainer):
    usual, replaced = make_trainer(), make_trainer()
    replaced.teacher_model = tiny_model("pieces", seed=2).eval()
    for trainer in (usual, replaced):
        trainer.train()
    assert losses(usual)[0] != losses(replaced)[0]
