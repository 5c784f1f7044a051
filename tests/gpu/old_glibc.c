/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Linked into the bundle's kvshm. libarchive calls this function, which glibc has only from 2.36
 * on, and would so keep the bundle from starting on Ubuntu 22.04 and RHEL 9.
 */
#include <errno.h>
#include <stdlib.h>
#include <sys/random.h>

void arc4random_buf(void *buf, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = getrandom((char *)buf + done, size - done, 0);

        if (got >= 0)
            done += (size_t)got;
        else if (errno != EINTR)
            abort();
    }
}
