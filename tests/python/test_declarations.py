# SPDX-License-Identifier: Apache-2.0
"""The package's classes list fields and members by name. These tests fail if a header has more."""

import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import kvshm
from kvshm._library import ffi, lib
from kvshm.records import _OUTPUT_PACKED

TOP = Path(__file__).resolve().parents[2]

# Each class that a call returns, its struct, and the struct's fields that it leaves out on purpose.
# The length of an array is left out where the class has the array as a list.
RECORDS = {
    kvshm.Batch: ("batch", "n_entries n_copies n_clears moves n_moves"),
    kvshm.BlockReport: ("block_report", ""),
    kvshm.Entry: ("entry", ""),
    kvshm.Event: ("event", "n_tokens n_peeked unused"),
    kvshm.Exit: ("exit", ""),
    kvshm.Finding: ("finding", ""),
    kvshm.GroupReport: ("group_report", ""),
    kvshm.Histogram: ("histogram", "n_buckets unused"),
    kvshm.HostTables: ("host_tables", ""),
    kvshm.Layout: ("layout", "n_stages"),
    kvshm.Message: ("message", "bytes"),
    kvshm.Model: ("model", "n_layers unused"),
    kvshm.Move: ("move", "unused"),
    kvshm.Output: ("output", ""),
    kvshm.Place: ("place", ""),
    kvshm.PoolInfo: ("pool_info", ""),
    kvshm.RankReport: ("rank_report", "unused"),
    kvshm.Report: (
        "report",
        "format flags pauses map n_cells n_ranks n_groups n_rows n_blocks n_findings "
        "request_names n_request_names",
    ),
    kvshm.RowEvent: ("row_event", ""),
    kvshm.RowReport: ("row_report", "n_blocks"),
    kvshm.SchedStats: ("sched_stats", ""),
    kvshm.SeqInfo: ("seq_info", "user tokens keys"),
    kvshm.Stats: ("stats", ""),
    kvshm.Step: (
        "step",
        "n_entries n_released n_started n_copies n_clears payload_bytes tables "
        "n_transfers moves n_moves n_finished unused",
    ),
    kvshm.StoreReport: ("store_report", ""),
    kvshm.Tables: ("tables", "id_bytes length_bytes"),
    kvshm.TierReport: ("tier_report", ""),
    kvshm.Transfer: ("transfer", "first_move n_moves unused"),
    kvshm.View: ("view", "copies clears"),
}

# The fields that these classes take from other memory than their struct's.
ADDED = {kvshm.Event: {"peeked"}, kvshm.RowReport: {"request_name"}, kvshm.Transfer: {"moves"}}

# As RECORDS, for the classes of options. Their boolean fields are the struct's flags.
OPTIONS = {
    kvshm.Group: ("group_opts", "size flags"),
    kvshm.Keys: ("key_opts", "size n_media"),
    kvshm.Layer: ("layer_opts", "size flags unused"),
    kvshm.Media: ("media", ""),
    kvshm.Pool: ("pool_opts", "size flags n_groups"),
    kvshm.Retention: ("retain_opts", "size flags"),
    kvshm.TablesOptions: ("tables_opts", "size flags"),
}


def c_fields(struct: str) -> list[str]:
    return [name for name, _ in ffi.typeof(f"struct kvshm_{struct}").fields]


def without_prefix(prefix: str, constants: dict[str, int]) -> dict[str, int]:
    return {n.removeprefix(prefix): value for n, value in constants.items() if n.startswith(prefix)}


class Drift(unittest.TestCase):
    def assert_fields(self, names: set[str], struct: str, left_out: str) -> None:
        self.assertCountEqual(
            [*names, *left_out.split()],
            c_fields(struct),
            f"give the class each field of struct kvshm_{struct}, or list it here as left out",
        )

    def test_each_record_has_the_fields_of_its_struct(self) -> None:
        for kind, (struct, left_out) in RECORDS.items():
            with self.subTest(kind.__name__):
                names = set(kind.__annotations__) - ADDED.get(kind, set())
                self.assert_fields(names, struct, left_out)

    def test_each_class_of_options_has_the_fields_of_its_struct(self) -> None:
        for kind, (struct, left_out) in OPTIONS.items():
            with self.subTest(kind.__name__):
                names = {name for name, type_ in kind.__annotations__.items() if type_ is not bool}
                self.assert_fields(names, struct, left_out)

    def test_no_public_record_escapes_these_tests(self) -> None:
        public = (getattr(kvshm, name) for name in kvshm.__all__)
        records = {kind for kind in public if hasattr(kind, "__match_args__")}
        # Copy has a test of its own, and Hit and Match each hold two results, not a struct.
        self.assertEqual(records, {*RECORDS, *OPTIONS, kvshm.Copy, kvshm.Hit, kvshm.Match})

    def test_entries_outputs_and_copies_have_their_fields_in_the_order_of_c(self) -> None:
        self.assertEqual(list(kvshm.Entry._fields), c_fields("entry"))
        self.assertEqual(kvshm.Entries._PACKED.size, ffi.sizeof("struct kvshm_entry"))
        self.assertEqual(list(kvshm.Output.__match_args__), c_fields("output"))
        self.assertEqual(_OUTPUT_PACKED.size, ffi.sizeof("struct kvshm_output"))
        renamed = {"from": "source", "to": "target"}
        self.assertEqual(list(kvshm.Copy._fields), [renamed.get(n, n) for n in c_fields("copy")])

    def test_each_flag_of_the_options_is_set_by_the_field_of_its_name(self) -> None:
        for defaults, prefix in (
            (kvshm.Group(), "KVSHM_GROUP_"),
            (kvshm.Layer("full", 1), "KVSHM_GROUP_"),
            (kvshm.Pool(max_seq_tokens=1), "KVSHM_POOL_"),
            (kvshm.Retention(), "KVSHM_RETAIN_"),
            (kvshm.TablesOptions(), "KVSHM_TABLES_"),
        ):
            flags = {}
            for name, default in vars(defaults).items():
                if isinstance(default, bool):
                    changed = dataclasses.replace(defaults, **{name: not default})
                    flags[("NO_" if default else "") + name.upper()] = changed._to_c().flags
            self.assertEqual(flags, without_prefix(prefix, vars(lib)))

    def test_each_enum_has_the_members_of_its_header(self) -> None:
        for kind, prefix, constants in (
            (kvshm.Beat, "KVSHM_BEAT_", vars(lib)),
            (kvshm.Content, "KVSHM_CONTENT_", vars(lib)),
            (kvshm.EntryFlag, "KVSHM_ENTRY_", vars(lib)),
            (kvshm.EventType, "KVSHM_EVENT_", vars(lib)),
            (kvshm.Tier, "KVSHM_TIER_", vars(lib)),
            (kvshm.TransferType, "KVSHM_TRANSFER_", vars(lib)),
            (kvshm.Finish, "KVSHM_FINISH_", vars(lib)),
            (kvshm.LoadState, "KVSHM_LOAD_", vars(lib)),
            (kvshm.SeqState, "KVSHM_SEQ_", ffi.typeof("enum kvshm_seq_state").relements),
        ):
            self.assertEqual(dict(kind.__members__), without_prefix(prefix, constants))

    def test_each_status_has_one_public_exception(self) -> None:
        public = (getattr(kvshm, name) for name in kvshm.__all__)
        errors = [e for e in public if isinstance(e, type) and issubclass(e, kvshm.Error)]
        self.assertCountEqual([e.status for e in errors], ffi.typeof("enum kvshm_status").elements)


class Generation(unittest.TestCase):
    def import_with(self, source: str, **environment: object) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [sys.executable, "-c", f"import kvshm; {source}"],
            env={**os.environ, **{name: str(value) for name, value in environment.items()}},
            capture_output=True,
            text=True,
        )

    def test_what_is_added_to_a_header_needs_no_declaration_in_python(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        top = Path(folder.name)
        for source in *TOP.glob("include/kvshm/*.h"), *TOP.glob("python/**/*.py"):
            (top / source.relative_to(TOP)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, top / source.relative_to(TOP))

        def append_to_header(declarations: str) -> None:
            with (top / "include/kvshm/kvshm.h").open("a") as header:
                header.write(declarations)
            script = top / "python/generate_declarations.py"
            subprocess.check_output([sys.executable, script, top / "python/kvshm"])

        # The library links to libc, so it resolves strlen like one of its own functions.
        append_to_header("""
            #include <stdbool.h>
            #define KVSHM_BIG (UINT64_MAX - 1)
            #define KVSHM_NEGATIVE (-(1 << 4))
            struct kvshm_new_opts { uint32_t size; bool is_on; const char *path; };
            size_t strlen(const char *text);
        """)
        shown = self.import_with(
            "from kvshm._library import lib, make; opts = make('kvshm_new_opts', path='abc');"
            "print(lib.KVSHM_BIG, lib.KVSHM_NEGATIVE, opts.size, lib.strlen(opts.path))",
            PYTHONPATH=top / "python",
        )
        size = 8 + ffi.sizeof("char *")
        self.assertEqual(shown.stdout, f"{2**64 - 2} -16 {size} 3\n", shown.stderr)

        append_to_header("void kvshm_of_a_later_release(void);")
        refused = self.import_with("", PYTHONPATH=top / "python")
        self.assertRegex(refused.stderr, "ImportError: cannot load .*kvshm_of_a_later_release")

    def test_kvshm_library_names_the_file_to_load(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "another.so")
            refused = self.import_with("", KVSHM_LIBRARY=copy)
            self.assertRegex(refused.stderr, "ImportError: cannot load .*another.so")

            shutil.copyfile(os.environ["KVSHM_LIBRARY"], copy)
            maps = self.import_with("print(open('/proc/self/maps').read())", KVSHM_LIBRARY=copy)
            self.assertIn("another.so", maps.stdout)
            self.assertNotIn("libkvshm", maps.stdout)
