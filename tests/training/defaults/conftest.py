import pytest

from gold import GOLDConfig, GOLDTrainer


def sheet(count, answers=True):
    """Model-written rows, as a sheet with the heading `Prompt` gives them."""
    rows = [{"Prompt": f"Add {n} and 3.", "Answer": f"It is {n + 3}."} for n in range(count)]
    return rows if answers else [{"Prompt": row["Prompt"]} for row in rows]


@pytest.fixture
def rows():
    return sheet


@pytest.fixture
def plain_trainer(student, teacher, tmp_path):
    """A trainer with no setting but those that are given, on 30 rows with answers unless others are."""

    def make(trainer_class=GOLDTrainer, **arguments):
        settings = {"output_dir": str(tmp_path / "run"), "disable_tqdm": True, "use_cpu": True}
        for name in set(arguments) & set(GOLDConfig.__dataclass_fields__) - {"callbacks"}:
            settings[name] = arguments.pop(name)
        defaults = {"model": student, "teacher_model": teacher, "train_dataset": sheet(30)}
        return trainer_class(args=GOLDConfig(**settings), **defaults | arguments)

    return make
