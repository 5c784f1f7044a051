/* SPDX-License-Identifier: Apache-2.0 */
/* Keeps the table of the members' pids, and their process group. */
#include "src/launch/members.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "src/launch/process_tree.h"
#include "src/launch/spawn.h"

int kvs_members_start(struct kvs_members *members, uint32_t member)
{
    pid_t pgid = members->n_alive ? members->pgid : 0;
    int error = kvs_spawn_member(members->spec, kvs_launch_spec_rank(members->spec, member), pgid,
                                 &members->pids[member]);

    if (error)
        return error;
    members->n_alive++;
    /* If everyone had left the process group, it is gone and the member has made a new one. */
    if (!pgid || kill(-pgid, 0) != 0)
        members->pgid = members->pids[member];
    return 0;
}

void kvs_members_signal_all(const struct kvs_members *members, int signo)
{
    if (!members->pgid)
        return;
    kill(-members->pgid, signo);
    if (kvs_signal_descendants(getpid(), members->pgid, signo))
        return;
    /* Without /proc, only the members themselves can be found outside the process group. */
    for (uint32_t i = 0; i < members->spec->n_members; i++)
        if (members->pids[i] && getpgid(members->pids[i]) != members->pgid)
            kill(members->pids[i], signo);
}

void kvs_members_signal_leader(const struct kvs_members *members, int signo)
{
    /* Stop a wrapper first, so that it has the signal before it sees its child die of it. */
    kill(members->pids[0], SIGSTOP);
    kvs_signal_descendants(members->pids[0], 0, signo);
    kill(members->pids[0], signo);
    kvs_members_signal_all(members, SIGCONT);
}

struct kvshm_exit kvs_members_describe_exit(const struct kvs_members *members, uint32_t member,
                                            int status, int signo)
{
    return (struct kvshm_exit){status, signo, kvs_launch_spec_rank(members->spec, member),
                               .pid = members->pids[member]};
}

enum kvs_reaped kvs_members_reap(struct kvs_members *members, uint32_t *member,
                                 struct kvshm_exit *exit)
{
    int wait_status;
    pid_t pid;

    while ((pid = waitpid(-1, &wait_status, WNOHANG)) > 0) {
        int signo = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0;
        int status = signo ? 128 + signo : WEXITSTATUS(wait_status);

        for (uint32_t i = 0; i < members->spec->n_members; i++) {
            if (members->pids[i] != pid)
                continue;
            *member = i;
            *exit = kvs_members_describe_exit(members, i, status, signo);
            members->pids[i] = 0;
            members->n_alive--;
            return KVS_REAPED_MEMBER;
        }
    }
    return pid == 0 ? KVS_CHILDREN_RUNNING : KVS_NO_CHILDREN;
}

bool kvs_members_have_engine(const struct kvs_members *members)
{
    const struct kvs_launch_spec *spec = members->spec;
    uint32_t n_relays = spec->relay_argv && members->pids[spec->n_members - 1];

    return members->n_alive > n_relays;
}
