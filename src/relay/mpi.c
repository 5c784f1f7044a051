/* SPDX-License-Identifier: Apache-2.0 */
/*
 * kvshm-relay RANKS_PER_HOST: a relay with MPI as its link. `kvshm run --mpi` starts one on each
 * host. It is a program of its own, so that nothing else links MPI.
 *
 * MPI's waits spin and have no timeouts, so none is used. After a failure it exits without
 * MPI_Finalize, which is a collective.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "src/base/clock.h"
#include "src/base/error.h"
#include "src/base/opts.h"
#include "src/relay/relay.h"

enum {
    DEFAULT_LINK_MS = 10000,
    LEAST_LINK_MS = 500,
    START_S = 120,
    DRAIN_MS = 100
};

struct transfer {
    struct transfer *next;
    MPI_Request request;
    size_t bytes;
    char data[];
};

struct mpi_link {
    struct transfer *sending;
    struct transfer *receiving[KVSHM_MAX_RANKS];
    struct transfer *received;
};

static volatile sig_atomic_t stop_signo;
static volatile sig_atomic_t is_through;

static enum kvshm_status check(int error)
{
    char text[MPI_MAX_ERROR_STRING] = "";
    int length;

    if (error == MPI_SUCCESS)
        return KVSHM_OK;
    MPI_Error_string(error, text, &length);
    return KVS_FAIL(KVSHM_PEER_DEAD, "cannot be reached: %s", text);
}

static struct transfer *make_transfer(size_t bytes)
{
    struct transfer *transfer = malloc(sizeof(*transfer) + bytes);

    if (transfer)
        transfer->bytes = bytes;
    else
        kvs_set_error("has a message of %zu bytes, for which there is no memory", bytes);
    return transfer;
}

static void reap_sends(struct mpi_link *link)
{
    for (struct transfer **at = &link->sending; *at;) {
        struct transfer *transfer = *at;
        int is_over = 0;

        if (MPI_Test(&transfer->request, &is_over, MPI_STATUS_IGNORE) != MPI_SUCCESS || is_over) {
            *at = transfer->next;
            free(transfer);
        } else {
            at = &transfer->next;
        }
    }
}

static enum kvshm_status send_message(void *context, uint32_t host, const void *data, size_t bytes)
{
    struct mpi_link *link = context;
    struct transfer *transfer = make_transfer(bytes);

    if (!transfer)
        return KVSHM_NO_MEMORY;
    memcpy(transfer->data, data, bytes);
    transfer->request = MPI_REQUEST_NULL;
    transfer->next = link->sending;
    link->sending = transfer;
    return check(MPI_Isend(transfer->data, (int)bytes, MPI_BYTE, (int)host, 0, MPI_COMM_WORLD,
                           &transfer->request));
}

/* Open MPI's probe checks its queue before it reads the network, so a miss is tried once more. */
static enum kvshm_status begin_receiving(struct mpi_link *link, uint32_t host)
{
    enum kvshm_status status = KVSHM_OK;
    MPI_Status found;
    int has_come = 0;
    int bytes;

    for (int i = 0; i < 2 && !status && !has_come; i++)
        status = check(MPI_Iprobe((int)host, 0, MPI_COMM_WORLD, &has_come, &found));
    if (status || !has_come)
        return status ? status : KVSHM_WAIT;
    MPI_Get_count(&found, MPI_BYTE, &bytes);

    struct transfer *transfer = link->receiving[host] = make_transfer((size_t)bytes);
    if (!transfer)
        return KVSHM_NO_MEMORY;
    return check(MPI_Irecv(transfer->data, bytes, MPI_BYTE, (int)host, 0, MPI_COMM_WORLD,
                           &transfer->request));
}

static enum kvshm_status receive_message(void *context, uint32_t host, struct kvs_reader *message)
{
    struct mpi_link *link = context;
    int is_whole = 0;

    reap_sends(link);

    enum kvshm_status status = link->receiving[host] ? KVSHM_OK : begin_receiving(link, host);
    if (!status)
        status = check(MPI_Test(&link->receiving[host]->request, &is_whole, MPI_STATUS_IGNORE));
    if (status || !is_whole)
        return status ? status : KVSHM_WAIT;
    free(link->received);
    link->received = link->receiving[host];
    link->receiving[host] = NULL;
    *message = (struct kvs_reader){link->received->data, link->received->bytes};
    return KVSHM_OK;
}

static void note_stop(int signo)
{
    stop_signo = signo;
}

/* Starting and finalising are collectives, which only a signal can end. */
static void give_up(int signo)
{
    static const char text[] = "kvshm: the relays have not met: every host must run with --mpi\n";

    if (is_through || signo != SIGALRM)
        _exit(is_through ? 0 : 128 + signo);
    _exit(write(STDERR_FILENO, text, sizeof(text) - 1) < 0 ? 2 : 1);
}

static void catch_signals(void (*handler)(int))
{
    static const int caught[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};

    for (size_t i = 0; i < KVS_COUNT(caught); i++)
        sigaction(caught[i], &(struct sigaction){.sa_handler = handler}, NULL);
    signal(SIGUSR1, SIG_IGN);
    signal(SIGUSR2, SIG_IGN);
    signal(SIGALRM, give_up);
}

static enum kvshm_status meet(struct kvs_relay_opts *opts, char (*names)[KVS_HOST_BYTES])
{
    char own[KVS_HOST_BYTES];
    char node[KVS_HOST_BYTES] = "";
    int host;
    int n_hosts;

    MPI_Init(NULL, NULL);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &host);
    MPI_Comm_size(MPI_COMM_WORLD, &n_hosts);
    if ((uint32_t)n_hosts != opts->n_hosts)
        return KVS_FAIL(KVSHM_INVALID,
                        "MPI has %d processes, not %u: is its launcher that of kvshm-relay's MPI?",
                        n_hosts, opts->n_hosts);
    opts->host = (uint32_t)host;
    gethostname(node, sizeof(node) - 1);
    snprintf(own, sizeof(own), "host %u (%.40s)", opts->host, node);
    return check(
        MPI_Allgather(own, sizeof(own), MPI_CHAR, names, sizeof(own), MPI_CHAR, MPI_COMM_WORLD));
}

static enum kvshm_status read_opts(struct kvs_relay_opts *opts, const char *host_ranks)
{
    uint32_t n_ranks = 0;
    enum kvshm_status status = kvs_env_number(KVS_ENV_RANKS, &n_ranks);

    opts->host_ranks = (uint32_t)strtoul(host_ranks, NULL, 10);
    if (status || !opts->host_ranks || !n_ranks || n_ranks > KVSHM_MAX_RANKS ||
        !kvs_env_text(KVS_ENV_NAME))
        return KVS_FAIL(KVSHM_INVALID, "kvshm-relay is only for kvshm's --mpi to start");
    opts->n_hosts = n_ranks / opts->host_ranks;
    status = kvs_env_number(KVS_ENV_LINK, &opts->link_ms);
    opts->link_ms = kvs_max(kvs_or_default(opts->link_ms, DEFAULT_LINK_MS), LEAST_LINK_MS);
    return status ? status : kvs_name_choose(kvs_env_text(KVS_ENV_NAME), &opts->name);
}

int main(int argc, char **argv)
{
    static char names[KVSHM_MAX_RANKS][KVS_HOST_BYTES];
    static struct mpi_link link;
    struct kvs_relay_opts opts = {{send_message, receive_message, &link},
                                  .host_names = (const char(*)[KVS_HOST_BYTES])names,
                                  .stop = &stop_signo};
    enum kvshm_status status = read_opts(&opts, argc == 2 ? argv[1] : "");

    prctl(PR_SET_TIMERSLACK, 1000); /* its sleeps are shorter than the usual slack */
    catch_signals(give_up);
    alarm(START_S);
    if (!status)
        status = meet(&opts, names);
    alarm(0);
    catch_signals(note_stop);
    if (!status)
        status = kvs_relay_run(&opts);
    for (uint64_t end_ns = kvs_deadline_ns(DRAIN_MS); link.sending && kvs_now_ns() < end_ns;)
        reap_sends(&link);

    if (status && !stop_signo)
        fprintf(stderr, "kvshm: %s%s%s\n", names[opts.host], *names[opts.host] ? ": " : "",
                kvshm_last_error());
    if (status)
        _exit(stop_signo ? 128 + stop_signo : 1 + (status == KVSHM_INVALID));
    is_through = 1;
    catch_signals(give_up);
    alarm(1 + opts.link_ms / 1000);
    MPI_Finalize();
    return 0;
}
