/* SPDX-License-Identifier: Apache-2.0 */
/* Parses options with getopt_long(), and checks their values. */
#include "src/cli/common/options.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"

enum {
    FIRST_LONG_CODE = 256
};

/* The suffixes k to T, or KiB to TiB, are powers of 1024. Any other suffix gives zero. */
static double multiplier_of(const char *suffix)
{
    static const char *const suffixes[][2] = {
        {"", ""}, {"k", "KiB"}, {"M", "MiB"}, {"G", "GiB"}, {"T", "TiB"}};
    double multiplier = 1;

    for (size_t i = 0; i < COUNT(suffixes); i++) {
        if (strcasecmp(suffix, suffixes[i][0]) == 0 || strcasecmp(suffix, suffixes[i][1]) == 0)
            return multiplier;
        multiplier *= 1024;
    }
    return 0;
}

/* Read digits with at most one point. strtod() alone would also take signs, "inf" and hex. */
static bool read_decimal(const char *text, double *value, const char **rest)
{
    char *end;

    *value = strtod(text, &end);
    *rest = end;
    return end > text && (size_t)(end - text) == strspn(text, "0123456789.");
}

bool parse_count(const char *what, const char *text, uint32_t least, uint32_t most, uint32_t *count)
{
    const char *suffix;
    double value;

    if (read_decimal(text, &value, &suffix) && multiplier_of(suffix) > 0) {
        value *= multiplier_of(suffix);
        if (value >= least && value <= most && value == (uint32_t)value) {
            *count = (uint32_t)value;
            return true;
        }
    }
    complain("%s takes a whole number from %u to %u, such as 512, 64k or 2MiB, not \"%s\"", what,
             least, most, text);
    return false;
}

bool parse_seconds(const char *what, const char *text, double *seconds)
{
    const char *unit;
    double value;

    if (read_decimal(text, &value, &unit)) {
        for (size_t i = 0; i < N_TIME_UNITS; i++, value /= 1000) {
            if ((strcmp(unit, time_units[i]) == 0 || (value == 0 && !*unit)) && value <= 86400) {
                *seconds = value;
                return true;
            }
        }
    }
    return FAIL(false,
                "%s takes a time of up to a day in s, ms, us, ns or ps, such as 8ms, not \"%s\"",
                what, text);
}

static bool parse_bytes(const char *what, const char *text, bool takes_zero, uint64_t *bytes)
{
    const char *suffix;
    double value;

    if (read_decimal(text, &value, &suffix) && multiplier_of(suffix) > 0) {
        value *= multiplier_of(suffix);
        if ((value >= 1 && value < 0x1p63) || (value == 0 && takes_zero)) {
            *bytes = (uint64_t)value;
            return true;
        }
    }
    return FAIL(false, "%s takes a size such as 512M, 1.5GiB or 2T, in powers of 1024, not \"%s\"",
                what, text);
}

/* Store item i of a list, or a single number as item 0. */
static bool set_number(const struct option_spec *spec, const char *what, const char *text,
                       uint32_t i)
{
    const char *rest;

    if (spec->count)
        return parse_count(what, text, (uint32_t)spec->least, (uint32_t)spec->most,
                           &spec->count[i]);
    if (spec->bytes)
        return parse_bytes(what, text, spec->takes_zero, &spec->bytes[i]);
    if (spec->seconds)
        return parse_seconds(what, text, &spec->seconds[i]) &&
               (spec->seconds[i] >= spec->least ||
                FAIL(false, "%s takes at least %s", what, in_time_units(spec->least).text));
    if (!read_decimal(text, &spec->real[i], &rest) || *rest || spec->real[i] < spec->least ||
        spec->real[i] > spec->most)
        return FAIL(false, "%s takes a number from %.10g to %.10g, not \"%s\"", what, spec->least,
                    spec->most, text);
    return true;
}

static bool set_list(const struct option_spec *spec, const char *what, const char *text)
{
    char *copy = must_exist(strdup(text));
    bool is_valid = true;

    *spec->n_items = 0;
    if (spec->count && strpbrk(text, "Bb"))
        is_valid = FAIL(false, "%s takes counts, not bytes as in \"%s\"", what, text);
    for (char *rest = copy; is_valid && rest;)
        if (*spec->n_items == MAX_LIST_ITEMS)
            is_valid = FAIL(false, "%s takes at most %u values", what, MAX_LIST_ITEMS);
        else
            is_valid = set_number(spec, what, strsep(&rest, ","), (*spec->n_items)++);
    free(copy);
    return is_valid;
}

static bool set_option(const struct option_spec *spec, const char *text)
{
    char what[64];

    snprintf(what, sizeof(what), "--%s", spec->name);
    if (spec->is_given)
        *spec->is_given = true;
    if (spec->flag) {
        *spec->flag = true;
    } else if (spec->n_texts) {
        if (*spec->n_texts >= spec->most)
            return FAIL(false, "%s can be given at most %g times", what, spec->most);
        spec->text[(*spec->n_texts)++] = text;
    } else if (spec->text) {
        *spec->text = text;
    } else {
        return spec->n_items ? set_list(spec, what, text) : set_number(spec, what, text, 0);
    }
    return true;
}

static int code_of(const struct command_line *line, size_t i)
{
    return line->options[i].letter ? line->options[i].letter : FIRST_LONG_CODE + (int)i;
}

/* Fill in the two tables of getopt_long(). */
static void fill_getopt_tables(const struct command_line *line, struct option *longs, char *letters)
{
    letters = stpcpy(letters, line->stop_at_operand ? "+:h" : ":h");
    for (size_t i = 0; i < line->n_options; i++) {
        const struct option_spec *spec = &line->options[i];

        longs[i] = (struct option){spec->name, spec->flag ? no_argument : required_argument, NULL,
                                   code_of(line, i)};
        if (spec->letter) {
            *letters++ = spec->letter;
            letters = stpcpy(letters, spec->flag ? "" : ":");
        }
    }
    longs[line->n_options] = (struct option){"help", no_argument, NULL, 'h'};
}

static void complain_of_option(const struct command_line *line, int code, const char *word)
{
    char letter[] = {'-', (char)optopt, '\0'};

    if (code == ':')
        complain("%s needs a value", word);
    else if (optopt >= FIRST_LONG_CODE)
        complain("%.*s takes no value", (int)strcspn(word, "="), word);
    else
        complain("%s has no option \"%s\"; see kvshm %s --help", line->command,
                 optopt ? letter : word, line->command);
}

int parse_options(const struct command_line *line, int argc, char **argv)
{
    /* Both tables have room for --help and for a terminator. */
    struct option *longs = must_alloc(line->n_options + 2, sizeof(*longs));
    char *letters = must_alloc(2 * line->n_options + sizeof("+:h"), 1);
    int code;

    fill_getopt_tables(line, longs, letters);
    for (int found = -1; (code = getopt_long(argc, argv, letters, longs, &found)) != -1;
         found = -1) {
        const char *word = argv[optind - 1 - (optarg == argv[optind - 1])];
        size_t i = 0;

        /* Refuse --gra for --grace: it would stop working once another option began with it. */
        if (found >= 0 && strcspn(word, "=") != strlen("--") + strlen(longs[found].name))
            exit(FAIL(EXIT_USAGE, "write --%s in full, not \"%s\"", longs[found].name, word));
        if (code == 'h') {
            fputs(line->help, stdout);
            exit(flush_output(EXIT_OK));
        }
        while (i < line->n_options && code_of(line, i) != code)
            i++;
        if (i == line->n_options)
            complain_of_option(line, code, argv[optind - 1]);
        if (i == line->n_options || !set_option(&line->options[i], optarg))
            exit(EXIT_USAGE);
    }
    free(longs);
    free(letters);
    return optind;
}

char **parse_operands(const struct command_line *line, int argc, char **argv, int n_operands,
                      const char *wanted)
{
    int first = parse_options(line, argc, argv);

    if (argc - first != n_operands)
        exit(FAIL(EXIT_USAGE, "%s takes %s; see kvshm %s --help", line->command, wanted,
                  line->command));
    return argv + first;
}
