check_PROGRAMS += bench/recovery bench/relay
bench_recovery_CFLAGS = $(STRICT_CFLAGS)
bench_recovery_LDADD = libkvshm.la
bench_relay_CFLAGS = $(STRICT_CFLAGS)
bench_relay_LDADD = libkvshm.la

EXTRA_DIST += \
	bench/compare.py \
	bench/prediction.py \
	bench/python_step.py \
	bench/relay.sh \
	bench/spread.py \
	bench/store_decode.py \
	bench/store_peer_runs.py \
	bench/store_peers.py \
	bench/vllm_peer.py \
	bench/vllm_serving.py
