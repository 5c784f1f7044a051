# SPDX-License-Identifier: Apache-2.0
"""The package's declarations against the C headers."""

import ctypes
import os
import re
import shlex
import subprocess
import unittest
from pathlib import Path

import kvshm
from kvshm import _library, _structs, errors

INCLUDE = Path(__file__).resolve().parents[2] / "include"
HEADERS = re.sub(
    r"/\*.*?\*/", "", "".join(path.read_text() for path in INCLUDE.glob("*/*.h")), flags=re.S
)


class Declarations(unittest.TestCase):
    def assert_true_in_c(self, conditions):
        source = "#include <kvshm/kvshm.h>\n" + "".join(
            f'_Static_assert({condition}, "{condition}");\n' for condition in conditions
        )
        compiler = shlex.split(os.environ.get("CC", "cc"))
        command = [*compiler, "-std=c11", "-fsyntax-only", f"-I{INCLUDE}", "-xc", "-"]
        result = subprocess.run(command, input=source, text=True, capture_output=True)
        self.assertEqual(result.returncode, 0, result.stderr)

    def test_every_struct_has_the_layout_of_its_header(self):
        conditions = []
        for name, struct in vars(_structs).items():
            if not hasattr(struct, "_fields_"):
                continue
            c_name = "struct kvshm" + re.sub("[A-Z]", lambda m: "_" + m[0].lower(), name)
            conditions.append(f"sizeof({c_name}) == {ctypes.sizeof(struct)}")
            for field, kind in struct._fields_:
                conditions += [
                    f"offsetof({c_name}, {field}) == {getattr(struct, field).offset}",
                    f"sizeof((({c_name} *)0)->{field}) == {ctypes.sizeof(kind)}",
                ]
        self.assertGreater(len(conditions), 300)
        self.assert_true_in_c(conditions)

    def test_every_constant_has_the_value_of_its_header(self):
        enums = {
            "ENTRY": kvshm.EntryFlag,
            "SEQ": kvshm.SeqState,
            "LOAD": kvshm.LoadState,
            "CONTENT": kvshm.Content,
            "FINISH": kvshm.Finish,
        }
        values = {f"{prefix}_{m.name}": m.value for prefix, enum in enums.items() for m in enum}
        values.update({name: getattr(kvshm, name) for name in kvshm.__all__ if name.isupper()})
        for switch, name in [
            ({"caching": False}, "NO_CACHING"),
            ({"overcommit": True}, "OVERCOMMIT"),
            ({"clear_blocks": True}, "CLEAR_BLOCKS"),
            ({"drop_last": True}, "DROP_LAST"),
        ]:
            values[f"POOL_{name}"] = kvshm.Pool(max_seq_tokens=1, **switch)._to_c().flags
        self.assert_true_in_c(f"KVSHM_{name} == {value}" for name, value in values.items())

    def test_every_status_has_an_exception(self):
        statuses = re.search(r"enum kvshm_status \{(.*?)\}", HEADERS, re.S)[1]
        self.assertEqual({0, *errors.BY_STATUS}, set(map(int, re.findall(r"= (\d+)", statuses))))

    def test_every_function_takes_arguments_of_the_widths_of_its_header(self):
        widths = {"uint32_t": 4, "int": 4, "uint64_t": 8, "kvshm_seq": 8}
        for name, arguments in _library._CHECKED.items():
            declared = re.search(rf"kvshm_status kvshm_{name}\((.*?)\);", HEADERS, re.S)[1]
            expected = [
                ctypes.sizeof(ctypes.c_void_p)
                if "*" in argument or "size_t" in argument
                else widths[argument.split()[0]]
                for argument in declared.replace("(void *context, const char *name)", "").split(",")
            ]
            self.assertEqual([ctypes.sizeof(kind) for kind in arguments], expected, name)
