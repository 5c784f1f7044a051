/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cli/bench/store/server.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/programs.h"
#include "src/cli/common/stop_signals.h"

int server_prepare(struct bench_server *server, const char *parent)
{
    *server = (struct bench_server){0};
    snprintf(server->dir, sizeof(server->dir), "%s/kvshm-bench-XXXXXX", parent);
    if (!mkdtemp(server->dir))
        return FAIL(EXIT_FAILED, "cannot make a folder in %s: %s", parent, strerror(errno));
    snprintf(server->name, sizeof(server->name), "bench-%d-%s", getpid(),
             strrchr(server->dir, '-') + 1);
    return EXIT_OK;
}

/* In its own process group, it gets no Ctrl-C, and so serves until the benchmark has stopped. */
static _Noreturn void become_server(struct bench_server *server, int output_fd)
{
    char memory[32];
    char disk[32];
    char *argv[] = {own_program(), "store",     "serve", server->name, memory,
                    "--disk",      server->dir, disk,    NULL};

    snprintf(memory, sizeof(memory), "--memory=%" PRIu64, server->memory_bytes);
    snprintf(disk, sizeof(disk), "--disk-size=%" PRIu64, server->disk_bytes);
    if (!server->disk_bytes)
        argv[5] = NULL;
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    unblock_stop_signals();
    dup2(output_fd, STDOUT_FILENO);
    execv(argv[0], argv);
    _exit(FAIL(EXIT_FAILED, "cannot run %s: %s", argv[0], strerror(errno)));
}

/* The server prints a line once it is ready. If it fails instead, it says why. */
int server_start(struct bench_server *server)
{
    char line[256];
    int output[2];

    if (pipe2(output, O_CLOEXEC) != 0)
        return FAIL(EXIT_FAILED, "cannot make a pipe: %s", strerror(errno));

    pid_t pid = fork();
    if (!pid)
        become_server(server, output[1]);

    int status =
        pid < 0 ? FAIL(EXIT_FAILED, "cannot start a server: %s", strerror(errno)) : EXIT_OK;
    close(output[1]);
    server->pid = status ? 0 : pid;
    if (!status && read(output[0], line, sizeof(line)) <= 0)
        status =
            FAIL(EXIT_FAILED, "the server has not started; --data and --objects scale it down");
    close(output[0]);
    return status;
}

static void uncache_file(int dir_fd, const char *name)
{
    int fd = openat(dir_fd, name, O_RDONLY | O_CLOEXEC);

    if (fd >= 0) {
        posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
        close(fd);
    }
}

static void remove_file(int dir_fd, const char *name)
{
    unlinkat(dir_fd, name, 0);
}

static void visit_files(const char *path, void (*visit)(int dir_fd, const char *name))
{
    DIR *dir = opendir(path);

    if (!dir)
        return;
    for (const struct dirent *entry; (entry = readdir(dir));)
        if (entry->d_name[0] != '.')
            visit(dirfd(dir), entry->d_name);
    closedir(dir);
}

void server_stop(struct bench_server *server)
{
    if (!server->pid)
        return;
    kill(server->pid, SIGTERM);
    waitpid(server->pid, NULL, 0);
    server->pid = 0;
    kvshm_store_remove(server->name);
    visit_files(server->dir, uncache_file);
}

void server_clear(struct bench_server *server)
{
    server_stop(server);
    visit_files(server->dir, remove_file);
}

void server_remove(struct bench_server *server)
{
    server_clear(server);
    rmdir(server->dir);
}
