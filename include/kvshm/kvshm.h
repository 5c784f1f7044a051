/* SPDX-License-Identifier: Apache-2.0 */
/* All of kvshm. Start with kvshm(7). */
#ifndef KVSHM_KVSHM_H
#define KVSHM_KVSHM_H

#include <kvshm/events.h>
#include <kvshm/inspect.h>
#include <kvshm/kernel.h>
#include <kvshm/launch.h>
#include <kvshm/leader.h>
#include <kvshm/model.h>
#include <kvshm/pool.h>
#include <kvshm/record.h>
#include <kvshm/sched.h>
#include <kvshm/store.h>
#include <kvshm/transfer.h>
#include <kvshm/worker.h>

#endif
