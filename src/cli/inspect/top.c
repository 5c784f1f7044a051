/* SPDX-License-Identifier: Apache-2.0 */
/* Draws the frames of kvshm top, and sets up and restores the terminal. */
#include "src/cli/inspect/top.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <kvshm/kvshm.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/cli/common/options.h"
#include "src/cli/inspect/report.h"
#include "src/cli/inspect/report_text.h"
#include "src/cli/inspect/store_text.h"

static const char help[] =
    "usage: kvshm top NAME [--interval SECONDS]\n"
    "\n"
    "Watch a group's members, queue, speed and store, and a map of its pool, until q or\n"
    "Ctrl-C. Rates and times are those since the previous frame. It never delays the group.\n"
    "If standard output is no terminal, it prints one frame.\n"
    "\n"
    "  --interval SECONDS   between frames (default: 0.5)\n";

enum {
    TEXT_LINES = 17 /* the most lines of a frame, besides the ranks, the store and the map */
};

struct screen {
    uint32_t n_columns;
    uint32_t n_lines;
    bool has_colours;
};

static volatile sig_atomic_t last_signo;

static void note_signal(int signo)
{
    last_signo = signo;
}

/* Draw the pool. Each character stands for a range of blocks, and shows their most common state. */
static void draw_map(FILE *out, const struct kvshm_report *report, const struct screen *screen,
                     uint32_t n_lines)
{
    static const char *const looks[][2] = {
        {"#", "\033[33m#"}, {"+", "\033[36m+"}, {".", "\033[39m."}};
    const char *plain = screen->has_colours ? "\033[m" : "";
    uint32_t width = screen->n_columns > 4 ? screen->n_columns - 4 : 1;
    uint64_t n_chars = width * n_lines < report->n_cells ? width * n_lines : report->n_cells;

    for (uint64_t at = 0; at < n_chars; at++) {
        struct kvshm_map_cell sum = {0};

        for (uint64_t i = at * report->n_cells / n_chars; i < (at + 1) * report->n_cells / n_chars;
             i++) {
            sum.active += report->map[i].active;
            sum.cached += report->map[i].cached;
            sum.empty += report->map[i].empty;
        }

        int most = sum.active >= sum.cached && sum.active >= sum.empty ? 0
                   : sum.cached >= sum.empty                           ? 1
                                                                       : 2;
        fprintf(out, "%s%s", at % width ? "" : "\n  ", looks[most][screen->has_colours]);
    }
    fprintf(out, "\n  %s%s active   %s%s cached   %s%s empty   (blocks in each: about %.0f)\n",
            looks[0][screen->has_colours], plain, looks[1][screen->has_colours], plain,
            looks[2][screen->has_colours], plain,
            (double)(report->pool->n_blocks - 1) / (double)n_chars);
}

/*
 * A message is "WHO (details) WHAT". If it is too wide, break it there so that WHAT stays visible.
 */
static void draw_trouble(FILE *out, const char *trouble, const struct screen *screen)
{
    const char *gap = strlen(trouble) + 2 > screen->n_columns ? strstr(trouble, ") ") : NULL;

    if (gap)
        fprintf(out, "  %.*s\n", (int)(gap + 1 - trouble), trouble);
    fprintf(out, "  %s\n", gap ? gap + 2 : trouble);
}

/* A counter goes back if a new worker group has taken the name. */
static bool continues(const struct kvshm_report *report, const struct kvshm_report *before)
{
    return report->time_ms > before->time_ms && report->published >= before->published &&
           report->prompt_tokens >= before->prompt_tokens &&
           report->hit_tokens >= before->hit_tokens &&
           report->generated_tokens >= before->generated_tokens &&
           report->preemptions >= before->preemptions;
}

static void draw_interval(FILE *out, const struct kvshm_report *report,
                          const struct kvshm_report *before)
{
    double seconds = (double)(report->time_ms - before->time_ms) / 1000;
    uint64_t n_tokens = report->prompt_tokens - before->prompt_tokens;

    fprintf(out, "  Now       %.0f steps/s, %.0f prompt tokens/s, %.1f%% of them hit\n",
            (double)(report->published - before->published) / seconds, (double)n_tokens / seconds,
            percent(report->hit_tokens - before->hit_tokens, n_tokens));
    if (report->pool)
        fprintf(out, "            %.0f generated tokens/s, %.1f preemptions/s\n",
                (double)(report->generated_tokens - before->generated_tokens) / seconds,
                (double)(report->preemptions - before->preemptions) / seconds);
    print_times(out, report, before);
}

static void draw(FILE *out, const struct kvshm_report *report, const struct kvshm_report *before,
                 const struct screen *screen)
{
    uint32_t room = screen->n_lines > TEXT_LINES + 2 ? screen->n_lines - TEXT_LINES : 2;
    uint32_t n_ranks = report->n_ranks < room * 3 / 4 ? report->n_ranks : room * 3 / 4;
    uint32_t n_taken = n_ranks;

    fprintf(out, "Group \"%s\" is %s. Leader: pid %u%s. Step %s, %s committed.\n", report->name,
            report_state(report), report->leader_pid,
            report->leader_is_alive || !report->health ? "" : ", DEAD",
            with_commas(report->published).text, with_commas(report->committed).text);
    draw_trouble(out, report->trouble, screen);
    if (report->pool)
        print_use(out, report);
    if (before && continues(report, before))
        draw_interval(out, report, before);
    else
        print_times(out, report, NULL);
    fputc('\n', out);
    print_ranks(out, report, n_ranks);

    /* The store comes after the ranks, so that it never pushes them off a small screen. */
    if (report->store || *report->store_trouble) {
        fputc('\n', out);
        n_taken += 1 + print_store(out, report);
    }
    if (report->pool)
        draw_map(out, report, screen, room > n_taken ? room - n_taken : 1);
}

/* Draw a frame in one write, each line over the old one, so that nothing flickers. */
static void show(const struct kvshm_report *report, const struct kvshm_report *before)
{
    struct winsize size = {0};
    char *text = NULL;
    size_t bytes;
    FILE *out = open_memstream(&text, &bytes);

    if (!out)
        return;
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);

    const char *no_colour = getenv("NO_COLOR");
    const struct screen screen = {size.ws_col ? size.ws_col : 80, size.ws_row ? size.ws_row : 24,
                                  !no_colour || !*no_colour};
    draw(out, report, before, &screen);
    fclose(out);

    char *rest = text;
    fputs("\033[H", stdout);
    for (uint32_t line = 0; rest && line < screen.n_lines; line++)
        printf("%s%s\033[K", line ? "\n" : "", strsep(&rest, "\n"));
    fputs("\033[J", stdout);
    fflush(stdout);
    free(text);
}

/* Returns false for a key that ends the view. */
static bool wait_for_key(bool has_keys, double interval_s)
{
    struct pollfd keys = {has_keys ? STDIN_FILENO : -1, POLLIN, 0};
    char key = 0;

    return poll(&keys, 1, (int)(interval_s * 1000)) <= 0 ||
           (read(STDIN_FILENO, &key, 1) == 1 && key != 'q');
}

/*
 * A restart of all members creates new shared objects under the same name, so open the name again.
 * While there are none, keep showing the old ones.
 */
static void follow_name(struct kvshm_inspector **inspector, const char *name)
{
    struct kvshm_inspector *successor;

    if (kvshm_inspector_open(name, &successor) == KVSHM_OK) {
        kvshm_inspector_close(*inspector);
        *inspector = successor;
    }
}

/* Redraw until a key, a signal or the leader's closing of the group. Then restore the terminal. */
static enum kvshm_status watch(struct kvshm_inspector **inspector, double interval_s)
{
    const struct kvshm_report *before = NULL;
    const struct kvshm_report *report = NULL;
    enum kvshm_status status = KVSHM_OK;
    struct termios old;
    bool has_keys = tcgetattr(STDIN_FILENO, &old) == 0;

    if (has_keys) {
        struct termios raw = old;

        raw.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
        tcsetattr(STDIN_FILENO, TCSANOW, &raw);
    }
    fputs("\033[?1049h\033[?25l\033[?7l", stdout); /* alternate screen, no cursor, no wrapping */
    do {
        kvshm_report_free(before);
        before = report;
        if (before && !before->leader_is_alive)
            follow_name(inspector, before->name);
        status = kvshm_inspector_report(*inspector, KVSHM_REPORT_MAP, 0, &report);
        if (!status && report->health == KVSHM_CLOSED && before && before->health != KVSHM_CLOSED)
            status = KVSHM_CLOSED;
        if (!status)
            show(report, before);
    } while (!status && wait_for_key(has_keys, interval_s) &&
             (!last_signo || last_signo == SIGWINCH));
    fputs("\033[?7h\033[?25h\033[?1049l", stdout);
    fflush(stdout);
    if (has_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &old);
    kvshm_report_free(before);
    kvshm_report_free(report);
    return status;
}

static enum kvshm_status run_on_terminal(struct kvshm_inspector **inspector, double interval_s)
{
    static const int caught[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH};
    static char buffer[1 << 16];
    const struct sigaction action = {.sa_handler = note_signal};
    enum kvshm_status status;

    setvbuf(stdout, buffer, _IOFBF, sizeof(buffer));
    for (size_t i = 0; i < COUNT(caught); i++)
        sigaction(caught[i], &action, NULL);
    while (!(status = watch(inspector, interval_s)) && last_signo == SIGTSTP) {
        last_signo = 0;
        raise(SIGSTOP);
    }
    return status;
}

int cmd_top(int argc, char **argv)
{
    double interval_s = 0.5;
    const struct option_spec options[] = {{"interval", .real = &interval_s, .most = 3600}};
    const struct command_line line = {"top", help, options, COUNT(options), false};
    const char *name = *parse_operands(&line, argc, argv, 1, "a group's name");
    const struct kvshm_report *report = NULL;
    struct kvshm_inspector *inspector;
    enum kvshm_status status = kvshm_inspector_open(name, &inspector);

    if (!status && isatty(STDOUT_FILENO))
        status = run_on_terminal(&inspector, interval_s < 0.02 ? 0.02 : interval_s);
    else if (!status && !(status = kvshm_inspector_report(inspector, KVSHM_REPORT_MAP, 0, &report)))
        draw(stdout, report, NULL,
             &(struct screen){80, TEXT_LINES + 10 + 2 * report->n_ranks, false});
    kvshm_report_free(report);
    kvshm_inspector_close(inspector);
    if (status == KVSHM_CLOSED)
        printf("Group \"%s\" has closed.\n", name);
    return status && status != KVSHM_CLOSED ? fail_with(status) : EXIT_OK;
}
