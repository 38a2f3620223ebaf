"""Varied prompts are new, and keep what makes the real ones a task. The prompts here are model-written."""

import re
from random import Random

import pytest
import regex
import torch
from transformers import AutoModelForCausalLM

from gold.data.variation import PromptMixer, form_of, names_by_form
from gold.models.similar_words import similar_words
from gold.tokens.chat import IMAGE
from support import HUB, TEXTS, aligner

CITIES = ["Oslo", "Lima", "New York", "Rome", "Cairo", "Delhi", "Seoul", "Boston"]
PARTIES = ["alone", "with friends", "as a couple"]


def trips(seed, count=24):
    random, prompts = Random(seed), []
    for _ in range(count):
        start, end = random.sample(CITIES, 2)
        time = f"at {random.randint(6, 11)}:{random.randrange(0, 60, 5):02}"
        parts = [f"from {start}", f"to {end}", time, random.choice(PARTIES)]
        prompts.append("Fly " + " ".join(random.sample(parts, 4)))
    return prompts


def variations(prompts, marks=(), similar=None, times=10):
    mixer, random = PromptMixer(prompts, marks), Random(0)
    mixer.similar_words = similar or {}
    return [mixer.vary(prompt, random) for prompt in prompts * times]


@pytest.mark.parametrize("seed", range(5))
def test_most_variations_are_new_and_have_each_part_once(seed):
    real = trips(seed)
    varied = variations(real)
    assert len(set(varied) - set(real)) > 0.7 * len(varied)
    for prompt in varied:
        assert prompt.startswith("Fly ")
        assert [prompt.count(word) for word in (" from ", " to ", " at ", ":")] == [1] * 4
    with_one_party = [prompt for prompt in varied if sum(map(prompt.count, PARTIES)) == 1]
    assert len(with_one_party) > 0.85 * len(varied)


def test_a_number_stays_near_the_range_and_form_of_its_kind():
    real = [f"Pay {n} at {n % 5 + 7}:{5 * n % 60:02}, in {1990 + n}." for n in range(12)]
    found = [re.fullmatch(r"Pay (\d+) at (\d+):(\d\d), in (\d+)\.", each) for each in variations(real)]
    amounts, hours, minutes, years = ({int(match[part]) for match in found} for part in range(1, 5))
    assert amounts == set(range(13))
    assert hours <= set(range(7, 12))
    assert years <= set(range(1989, 2003))
    assert minutes - set(range(0, 60, 5))
    assert max(minutes) <= 60


def test_numbers_that_are_a_few_set_values_get_no_new_ones():
    real = [f"Inn {chr(65 + n)} has {2 * (n % 3) + 1} out of 5 stars" for n in range(12)]
    found = {re.search(r"\d+ out of \d+", each)[0] for each in variations(real)}
    assert found == {"1 out of 5", "3 out of 5", "5 out of 5"}


def test_numbers_of_two_and_three_digits_mix_unless_a_gap_parts_them():
    def short_ones_become(real):
        mixer, random = PromptMixer(real), Random(0)
        return {int(mixer.vary(real[0], random).split()[2]) for _ in range(500)}

    assert max(short_ones_become([f"{n}: from {20 * n} on" for n in range(1, 10)])) > 150
    assert max(short_ones_become([f"On day {n} of {1990 + n} then" for n in range(1, 10)])) < 12


def test_a_number_changes_the_more_often_the_more_its_like_differ():
    def kept(numbers):
        mixer, random = (
            PromptMixer([f"{chr(97 + at)} ({each})" for at, each in enumerate(numbers)]),
            Random(0),
        )
        return (
            sum(int(re.search(r"\d+", mixer.vary("a (0)", random))[0]) in numbers for _ in range(400)) / 400
        )

    assert kept(range(0, 100, 5)) < 0.35
    assert kept([0, 30, 60, 90] * 5) > 0.45


@pytest.mark.parametrize("seed", range(5))
def test_an_instruction_stays_whole_though_the_texts_have_its_words(seed):
    before, after = "Book it, from 1 to 3 seats, as a list.\n\nText: ", "\nAnswer  alone:\n"
    similar = {word: ["CHANGED"] for word in ("Book", "list", "alone", "Answer", "Oslo")}
    varied = variations([before + prompt + after for prompt in trips(seed)], similar=similar)
    assert all(
        each.startswith(before) and each.endswith(after) and each.count(before) == 1 for each in varied
    )
    assert any("CHANGED" in each for each in varied)


@pytest.mark.parametrize("seed", range(5))
def test_special_tokens_and_images_are_neither_split_nor_added_nor_lost(seed):
    random, marks = Random(seed), ["<|tool_2|>", IMAGE]
    real = [re.sub(" ", lambda _: random.choice([" "] * 9 + marks), prompt) for prompt in trips(seed)]
    varied = variations(real, marks, {"tool": ["CHANGED"]})
    for prompt, original in zip(varied, real * 10, strict=True):
        assert [prompt.count(part) for part in (*marks, "<|")] == [
            original.count(part) for part in (*marks, "<|")
        ]


@pytest.mark.parametrize(
    ("frame", "people", "places"),
    [
        ("请翻译：{}想去{}看看。", ["小王", "老李", "妈妈", "医生"], ["北京", "市场", "山顶", "学校"]),
        ("แปล:{}อยากไป{}วันนี้", ["แม่", "หมอ", "ครู", "เด็ก"], ["ตลาด", "ทะเล", "ภูเก็ต", "โรงเรียน"]),
        ("अनुवाद करें: {} को {} जाना है", ["माँ", "राम", "सीता", "पिता"], ["दिल्ली", "बाज़ार", "स्कूल", "गाँव"]),
    ],
)
def test_parts_are_combined_anew_in_any_script(frame, people, places):
    real = [frame.format(*pair) for pair in zip(people, places, strict=True)]
    possible = {frame.format(person, place) for person in people for place in places}
    varied = variations(real, times=40)
    assert len(set(varied) & possible) > 2 * len(real)
    start, middle, end = map(re.escape, frame.split("{}"))
    assert all(re.fullmatch(f"{start}.+{middle}.+{end}", prompt) for prompt in varied)
    # A vowel sign stays with its letter.
    letters = set(regex.findall(r"\X", "".join(real)))
    assert all(letters.issuperset(regex.findall(r"\X", prompt)) for prompt in varied)


@pytest.mark.parametrize("text", [*TEXTS, "", " ", "a \n", "9" * 5000, "\x00\ud800"], ids=ascii)
def test_a_prompt_with_no_other_to_draw_on_stays_as_it_is(text):
    assert set(variations([text], times=3)) == {text}


def test_any_texts_can_be_mixed_and_a_prompt_need_not_be_one_of_them():
    mixer = PromptMixer(TEXTS)
    for text in [*TEXTS, "Never seen 007 times."]:
        assert mixer.vary(text, Random(1)) == mixer.vary(text, Random(1))
    assert set("".join(variations(TEXTS[:10]))) <= set("".join(TEXTS) + "0123456789")


@pytest.mark.slow
def test_a_real_models_similar_words_are_of_one_kind():
    model = AutoModelForCausalLM.from_pretrained(HUB["smollm2"], dtype=torch.bfloat16)
    words = ["Monday", "twenty", "car", "Highest", "Zzyzxq"]
    found = similar_words(words, aligner("pythia", "smollm2").teacher, model.get_input_embeddings().weight)
    assert found.keys() == set(words[:4])
    assert {"Lowest", "Largest"} <= set(found["Highest"])
    assert {"Tuesday", "Friday"} <= set(found["Monday"])
    assert {"thirty", "forty"} <= set(found["twenty"])
    assert all(word.islower() and word not in ("car", "the", "a") for word in found["car"])


@pytest.mark.parametrize("first_kind", [3, 12, 21])
def test_each_of_several_instructions_stays_whole(first_kind):
    instructions = "Rate it from 1 to 5, as one of: good, fair, bad.\n", "Translate into French: "
    real = [instructions[number >= first_kind] + prompt for number, prompt in enumerate(trips(0))]
    similar = {word: ["CHANGED"] for word in ("Rate", "good", "fair", "French", "from", "Oslo")}
    varied = variations(real, similar=similar)
    for prompt, original in zip(varied, real * 10, strict=True):
        assert prompt.partition("Fly")[0] == original.partition("Fly")[0]
    assert len(set(varied) - set(real)) > len(varied) / 2


@pytest.mark.parametrize("quoted", ['"{}." ', "“{}!” ", "({}.) ", "「{}。」"])
def test_an_instruction_after_a_quoted_sentence_stays_whole(quoted):
    instructions = "Is this trip long?", "Name its city."
    real = [quoted.format(prompt) + instructions[number % 2] for number, prompt in enumerate(trips(0))]
    varied = variations(real, similar={word: ["CHANGED"] for word in ("trip", "long", "Name", "city")})
    assert all(prompt.endswith(instructions) for prompt in varied)


def test_a_kept_word_outlasts_every_variation():
    real = trips(0)
    mixer, random = PromptMixer(real), Random(0)
    mixer.similar_words = {"Paris": ["Rome"]}
    contrast = "Fly from Paris to Lima at 7:15 alone"
    varied = [mixer.vary(contrast, random, "Paris") for _ in range(100)]
    assert all(prompt.count("Paris") == 1 for prompt in varied)
    assert len(set(varied)) > 30


def test_names_are_renamed_and_set_values_are_not():
    prompts = [
        f"Book Zq{letter} as {['cheap', 'dear', 'free'][n % 3]}" for n, letter in enumerate("abcdefghijkl")
    ]
    mixer, random = PromptMixer(prompts), Random(0)
    pool = {form_of(word): [word] for word in ("Other", "other")}
    renamed = {word for _ in range(50) for word in mixer.new_names(prompts[0], "Zqa, cheap", pool, random)}
    assert renamed == {"Zqa"}


@pytest.mark.slow
def test_a_new_name_is_one_token_of_the_teachers_also_with_no_space_before_it():
    teacher = aligner("pythia", "smollm2").teacher
    names = names_by_form(teacher)[form_of("word")]
    assert len(names) > 1000
    assert sum(len(teacher.markup.literal(name)) > 1 for name in names) < 0.01 * len(names)


def test_a_contrasts_word_is_not_swapped_in_the_instruction():
    notes = ["We heard music.", *(f"Note {number} of the day." for number in range(9))]
    mixer = PromptMixer(f"Is this about music? {note}" for note in notes)
    swapped = mixer.with_word("Is this about music? We heard music.", "music", "news")
    assert swapped == "Is this about music? We heard news."


def test_a_line_with_no_spaces_or_signs_is_an_instruction_too():
    orders = "次の文を英語に翻訳してください", "次の文を短く要約してください"
    prompts = [
        f"{orders[number % 2]}\n{city}に{number}回行きました。" for number, city in enumerate(CITIES * 2)
    ]
    mixer, random = PromptMixer(prompts), Random(0)
    assert all(mixer.vary(each, random).split("\n")[0] == each.split("\n")[0] for each in prompts * 10)
