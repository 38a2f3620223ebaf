"""Each command's short help. It imports nothing, so it appears at once. `--help_all` lists every flag."""

COMMANDS = {
    "align": "show which tokens of two tokenizers spell the same text",
    "check": "show what a training run would do, and what is wrong with it",
    "derive": "make a student from a model, with other tokens or fewer layers",
    "eval": "score models side by side on held-out rows",
    "export": "save a student as plain weights, with any adapter merged in",
    "generate": "run a teacher once, and store its answers and scores",
    "train": "distil a teacher into a student",
}

_SCORING = """\
  --scorers NAME ...                   such as exact, last_number, token_f1,
                                       json_fields or file.py:function
  --answer_column COLUMN               the right answers
"""
_DATA = """\
data:
  --dataset_name NAME                  a file, a folder, a store or a hub name
  --dataset_prompt_field COLUMN        the prompts, if gold does not find them
  --dataset_completion_field COLUMN    their answers
  --chat_prompts false                 read prompts as raw text
"""
_MORE = """\
more:
  --config FILE                        a YAML file of flags; flags win over it
  --help_all                           list every flag
"""
_TRAINING = f"""\
models:
  --model_name_or_path NAME            the student: a hub name or a folder
  --teacher_model_name_or_path NAME    the teacher
  --teacher_model_server_url URL       a `vllm serve` that runs the teacher
  --teacher_system_prompt TEXT         an instruction for the teacher alone
  --teacher_model_kind KIND            self-teaching: base, live or ema
  --use_peft                           train a LoRA adapter
  --load_in_4bit                       quantise the student under its adapter

{_DATA}
training:
  --output_dir FOLDER                  for the student and its report
  --objective sft                      plain fine-tuning, for comparison
  --reward_funcs FILE.py:NAME ...      add rewards; needs --num_generations
  --tools FILE.py:NAME ...             functions that the student can call
  --new_prompts N                      have the teacher write N more prompts
  --use_vllm                           sample with vLLM
  --resume_from_checkpoint             go on from the last checkpoint

chosen by gold, unless you set them:
  --learning_rate RATE                 the peak rate
  --num_train_epochs N, --max_steps N  how long to train
  --lmbda SHARE                        of steps on the student's own samples
  --vary_prompts SHARE                 of rows whose prompt is varied, or 0
  --max_length N                       tokens that a model reads
  --max_completion_length N            tokens to sample
  --per_device_train_batch_size N      rows at a time
  --dataset_test_size SHARE            rows to hold out, or 0
  --defaults trl                       use TRL's defaults for all of these

judging:
  --baseline                           also fine-tune, and compare the two
{_SCORING}
{_MORE}"""
_USUAL_FLAGS = {
    "train": _TRAINING,
    "check": _TRAINING,
    "derive": f"""\
the source:
  --model NAME                         a hub name or a folder
  --output_dir FOLDER                  a new or empty folder, for the student

what to change, in any combination:
  --tokenizer NAME                     use another model's tokenizer
  --add_tokens N                       add those that shorten the data most
  --drop_unused_tokens                 drop those that the data never needs
  --num_layers N                       keep the N layers that matter most
  --intermediate_size N                keep N neurons in each MLP

{_DATA}  --num_texts N                        without data, the model writes N texts

{_MORE}""",
    "eval": f"""\
models:
  --model NAME ...                     hub names, folders or servers
  --teacher NAME                       the model to measure the gap to

{_DATA}  --dataset_test_size SHARE            score held-out rows only, or with 0 all

judging:
{_SCORING}  --judge NAME                         a model that says which answer is better
  --group_by COLUMN                    break the scores down
  --output_dir FOLDER                  for the answers and the page
  --json                               print JSON in place of the table

{_MORE}""",
    "export": f"""\
the student:
  --model NAME                         a student, an adapter or a checkpoint
  --output_dir FOLDER                  a new or empty folder
  --dtype NAME                         float32, bfloat16 or float16

{_MORE}""",
    "generate": f"""\
the teacher:
  --teacher_model_name_or_path NAME    a hub name, a folder or a server's model
  --teacher_model_server_url URL       vLLM, or an OpenAI-compatible chat API
  --teacher_system_prompt TEXT         an instruction for the teacher alone
  --use_vllm                           run the teacher with vLLM

{_DATA}
more prompts:
  --varied_prompts N                   add N variations of the data's
  --new_prompts N                      have the teacher write N like the data's
  --task_description TEXT              tells it what they ask for

the store:
  --output_dir FOLDER                  repeat the command to go on with it
  --max_completion_length N            tokens that the teacher may write
  --seq_kd                             also answer rows that have an answer
  --teacher_top_k N                    scores to keep for each token
  --reward_funcs FILE.py:NAME ...      keep only the answers that these reward

{_MORE}""",
    "align": """\
tokenizers:
  --student NAME, --teacher NAME       hub names or folders

input, one of:
  TEXT                                 an answer, or - for standard input
  --file FILE                          a file that holds the answer
  --dataset_name NAME                  report on a whole data set

showing:
  --prompt TEXT                        read the answer through both templates
  --html FILE                          write a page
  --json                               print JSON

more:
  --help_all                           list every flag
""",
}


def summary(command: str) -> str:
    return COMMANDS[command].capitalize() + "."


def short_help(command: str) -> str:
    return f"usage: gold {command} [flags]\n\n{summary(command)}\n\n{_USUAL_FLAGS[command]}"
