/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm metrics: prints or serves worker groups' figures in Prometheus's text format. */
#ifndef KVS_CLI_INSPECT_METRICS_H
#define KVS_CLI_INSPECT_METRICS_H

int cmd_metrics(int argc, char **argv);

#endif
