# SPDX-License-Identifier: Apache-2.0
"""kvshm.convert with a real tokenizer. The expected hits come from the lists of tokens."""

import contextlib
import gzip
import io
import json
import lzma
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from transformers import AutoTokenizer

from kvshm.convert import ConvertError, convert
from kvshm.convert.__main__ import main

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 16

SYSTEM = {"role": "system", "content": "You answer questions about rivers, briefly. " * 8}
NILE = {"role": "user", "content": "How long is the Nile, and where does it end?"}
RHINE = {"role": "user", "content": "Which countries does the Rhine cross? Grüße!"}
ANSWER = {"role": "assistant", "content": "It is about 6,650 km long and ends in Egypt. " * 5}
CHATS = [[SYSTEM, NILE], [SYSTEM, RHINE], [SYSTEM, NILE, ANSWER, RHINE]]


def response(message, **more):
    return {"choices": [{"index": 0, "message": message}], **more}


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def expected_hits(exchanges):
    """A cache that never evicts. An answer's last token and a prompt's last are not hit."""
    cached, total = [[]], 0
    for prompt, answer in exchanges:
        ends = range(0, len(prompt), BLOCK)
        total += max(n for n in ends for tokens in cached if tokens[:n] == prompt[:n])
        cached.append(prompt + answer[:-1])
    return total


class Convert(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.trace = self.folder / "trace.jsonl"
        # Loading takes a while, so only the test of the command line does it again.
        self.loading = self.enterContext(contextlib.ExitStack())
        self.loading.enter_context(
            mock.patch.object(AutoTokenizer, "from_pretrained", return_value=self.tokenizer)
        )

    def save(self, content, name="log.jsonl"):
        content = content if isinstance(content, str | bytes) else lines(content)
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return self.folder / name

    def rows(self, *paths, **options):
        self.summary = convert(paths, self.trace, MODEL, **options)
        return [json.loads(line) for line in self.trace.read_text().splitlines()[1:]]

    def chat(self, messages, **options):
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **options
        )

    def answer(self, message):
        return [*self.tokenizer.encode(message["content"]), self.tokenizer.eos_token_id]

    def assert_replay(self, exchanges):
        options = "--json", "--device", "host", "--max-seqs", "1", "--blocks", "1k"
        command = sys.executable, "-m", "kvshm", "replay", self.trace, *options
        result = json.loads(subprocess.check_output(command, timeout=120))
        self.assertGreater(expected_hits(exchanges), 0)
        self.assertEqual(
            [result[key] for key in ("prompt_tokens", "output_tokens", "hit_tokens")],
            [*(sum(len(pair[i]) for pair in exchanges) for i in (0, 1)), expected_hits(exchanges)],
        )

    def test_a_log_hits_what_its_tokens_share_with_earlier_prompts_and_answers(self):
        log = [{"request": {"messages": chat}, "response": response(ANSWER)} for chat in CHATS]
        self.rows(self.save(log))
        exchanges = [(self.chat(chat), self.answer(ANSWER)) for chat in CHATS]
        self.assert_replay(exchanges)
        self.assertGreater(expected_hits(exchanges), expected_hits((p, []) for p, _ in exchanges))

    def test_a_session_with_only_usage_hits_its_answers_too(self):
        usage = {"completion_tokens": len(self.answer(ANSWER))}
        chats = CHATS[0], CHATS[2]
        self.rows(self.save([{"messages": c, "usage": usage, "session_id": "a"} for c in chats]))
        self.assert_replay([(self.chat(chat), self.answer(ANSWER)) for chat in chats])

    def test_sharegpt_gives_a_session_for_each_conversation(self):
        names = {"system": "system", "user": "human", "assistant": "gpt"}
        chats = [*CHATS[2], ANSWER], [ANSWER], [*CHATS[1], ANSWER]
        records = [
            {
                "id": "x",
                "conversations": [{"from": names[m["role"]], "value": m["content"]} for m in c],
            }
            for c in chats
        ]
        a, b, c = self.rows(self.save(json.dumps(records, indent=2)))
        self.assertTrue(a["session_id"] == b["session_id"] != c["session_id"])
        self.assertIn("1 conversations without a question", self.summary.warnings[0])
        self.assert_replay([(self.chat(CHATS[i]), self.answer(ANSWER)) for i in (0, 2, 1)])

    def test_a_batch_is_paired_with_its_output_in_any_order(self):
        batch = [
            {"custom_id": f"r{i}", "body": {"messages": chat, "max_tokens": 7}}
            for i, chat in enumerate(CHATS)
        ]
        results = [
            {"custom_id": "r2", "response": None, "error": {"code": "expired"}},
            {"custom_id": "r1", "response": {"body": {"usage": {"completion_tokens": 3}}}},
            {"custom_id": "r0", "response": {"body": response(ANSWER, created=1700000000)}},
        ]
        output = self.save(results, "output.jsonl")
        rows = self.rows(output, self.save(batch))
        self.assertEqual([row["output_length"] for row in rows], [len(self.answer(ANSWER)), 3, 7])
        self.assertNotIn("timestamp", rows[0])
        with self.assertRaisesRegex(ConvertError, "give its input file too"):
            self.rows(output)

    def test_completions_take_text_and_tokens(self):
        text, more = SYSTEM["content"].strip(), " " + ANSWER["content"].strip()
        tokens, answer = self.tokenizer.encode(text), self.tokenizer.encode(more)
        log = [
            {"prompt": text, "response": {"choices": [{"text": more}]}},
            {"prompt": [text + more, "Rivers"]},
            {"prompt": tokens},
        ]
        self.rows(self.save(log))
        others = tokens + answer, self.tokenizer.encode("Rivers"), tokens
        self.assert_replay([(tokens, answer), *((prompt, []) for prompt in others)])

    def test_tools_and_content_parts_reach_the_template(self):
        template = (
            "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
            "{% for c in m.tool_calls %}{{ c.function.arguments.river }}{% endfor %}{% endfor %}"
        )
        tools = [{"type": "function", "function": {"name": "length"}}]
        call = {"function": {"name": "length", "arguments": '{"river": "the Blue Nile"}'}}
        parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
        messages = [
            {"role": "user", "content": parts},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "1450"},
        ]
        (row,) = self.rows(
            self.save([{"messages": messages, "tools": tools}]), chat_template=template
        )
        text = json.dumps(tools) + "One\ntwothe Blue Nile1450"
        self.assertEqual(row["input_length"], len(self.tokenizer.encode(text)))

    def test_other_images_salts_and_hidden_reasoning_share_nothing(self):
        def seeing(url):
            parts = [{"type": "image_url", "image_url": {"url": url}}, NILE["content"] * 3]
            return {"messages": [{"role": "user", "content": parts}]}

        rows = self.rows(self.save([*map(seeing, "aab"), {**seeing("a"), "cache_salt": "s"}]))
        a, again, b, salted = (row["hash_ids"][-1] for row in rows)
        self.assertEqual((a, len({a, b, salted})), (again, 3))

        usage = {"completion_tokens": 200, "completion_tokens_details": {"reasoning_tokens": 90}}
        log = [{"messages": chat, "response": response(ANSWER, usage=usage)} for chat in CHATS]
        first, _, last = self.rows(self.save(log))
        self.assertNotIn(first["output_hash_ids"][0], last["hash_ids"])

    def test_times_become_milliseconds_and_an_open_unit_is_asked_for(self):
        times = "2023-11-14T23:13:20.5+01:00", 1700000000.5, 1700000000500, 1700000000500000000
        rows = self.rows(self.save([{"prompt": "a", "timestamp": time} for time in times]))
        self.assertEqual({row["timestamp"] for row in rows}, {1700000000500})
        log = self.save([{"prompt": "a", "timestamp": 2.5}])
        with self.assertRaisesRegex(ConvertError, "log.jsonl:1: .*--time-unit"):
            self.rows(log)
        self.assertEqual(self.rows(log, time_unit="s")[0]["timestamp"], 2500)

    def test_the_trace_has_only_numbers_and_its_ids_differ_each_time(self):
        log = self.save([{"messages": CHATS[0], "session_id": "alice"}])
        (first,), (second,) = self.rows(log), self.rows(log)
        self.assertEqual(set(first), {"session_id", "input_length", "output_length", "hash_ids"})
        ids = [id for row in (first, second) for id in (row["session_id"], *row["hash_ids"])]
        self.assertEqual(len(set(ids)), len(ids))
        self.assertLess(max(ids), 2**53)

    def test_files_as_people_save_them_give_the_same_lengths(self):
        log = [{"messages": chat, "note": "é" * 50_000, "time": float("nan")} for chat in CHATS]
        text = lines(log)
        files = {
            "crlf": "\ufeff" + text.replace("\n", "\r\n\r\n"),
            "wide": text.encode("utf-16"),
            "array": json.dumps(log),
            "nested": [{"request": json.dumps(record)} for record in log],
            "log.gz": gzip.compress(text.encode()),
            "log.xz": lzma.compress(text.encode()),
        }
        for name, content in files.items():
            with self.subTest(name):
                lengths = [row["input_length"] for row in self.rows(self.save(content, name))]
                self.assertEqual(lengths, [len(self.chat(chat)) for chat in CHATS])

    def test_a_flaw_names_its_line_and_leaves_the_output_alone(self):
        flaws = {
            b'{"prompt": "a': "not valid JSON",
            b'{"prompt": "caf\xe9"}': "not valid UTF-8",
            gzip.compress(b"{}"): "needs its suffix",
            b'{"input": "a"}': "no messages, prompt or conversations",
            b'{"messages": "a"}': "not an array of objects",
            b'{"prompt": "a", "max_tokens": -1}': "max_tokens is -1",
            b'{"conversations": [{"from": "cat", "value": ""}]}': 'from is "cat"',
            b'{"a": ' + b"[" * 100_000: "limits",
        }
        self.trace.write_text("earlier")
        for flaw, cause in flaws.items():
            with self.assertRaisesRegex(ConvertError, f"log.jsonl:3: .*{cause}"):
                self.rows(self.save(b'{"prompt": "a"}\n\n' + flaw))
        self.assertEqual(self.trace.read_text(), "earlier")
        self.assertEqual(len(list(self.folder.iterdir())), 2)

        self.assertEqual(len(self.rows(self.save([{}, {"prompt": "a"}]), skip_bad=True)), 1)
        self.assertRegex(self.summary.warnings[0], "1 skipped records.*log.jsonl:1")

    def test_an_input_is_never_overwritten(self):
        log = self.save([{"prompt": "a"}])
        self.trace.symlink_to(log)
        with self.assertRaisesRegex(ConvertError, "would overwrite"):
            self.rows(log)

    def run_main(self, *arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            return main([*map(str, arguments), "--model", MODEL]), out.getvalue(), err.getvalue()

    def test_the_command_prints_a_whole_trace_or_nothing(self):
        status, out, err = self.run_main(self.save([{"prompt": "a"}, {}], "\x1b[2J"))
        self.assertEqual((status, out), (2, ""))
        self.assertIn("?[2J:2: ", err)
        self.loading.close()
        status, out, _ = self.run_main(self.save([{"messages": CHATS[0]}]), "--tokens-per-id", 4)
        header, row = map(json.loads, out.splitlines())
        self.assertEqual((status, header), (0, {"kvshm_trace": 1, "tokens_per_id": 4}))
        self.assertEqual(len(row["hash_ids"]), len(self.chat(CHATS[0])) // 4)


if __name__ == "__main__":
    unittest.main()
