/* SPDX-License-Identifier: Apache-2.0 */
/* The option parser. tests/cli/run.sh checks its messages. */
#include "src/cli/common/options.h"
#include "tests/support/support.h"

enum {
    N_OPTIONS = 300
};

TEST(a_command_can_have_any_number_of_options)
{
    static char names[N_OPTIONS][32];
    static struct option_spec options[N_OPTIONS];
    static uint32_t values[N_OPTIONS];
    const struct command_line line = {"many", "", options, N_OPTIONS, false};
    char *argv[] = {"many", "--option-0=1", "-Z", "2", "--option-299", "3", "operand", NULL};

    for (int i = 0; i < N_OPTIONS; i++) {
        snprintf(names[i], sizeof(names[i]), "option-%d", i);
        options[i] = (struct option_spec){names[i], (char)(i < 26 ? 'A' + i : 0),
                                          .count = &values[i], .most = 9};
    }
    assert_int_equal(parse_options(&line, COUNT(argv) - 1, argv), 6);
    assert_true(values[0] == 1 && values[25] == 2 && values[299] == 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {CASE(a_command_can_have_any_number_of_options)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
