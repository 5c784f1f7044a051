check_PROGRAMS += examples/leader examples/planner examples/worker
examples_leader_CFLAGS = $(STRICT_CFLAGS)
examples_leader_LDADD = libkvshm.la
examples_planner_CFLAGS = $(STRICT_CFLAGS)
examples_planner_LDADD = libkvshm.la
examples_worker_CFLAGS = $(STRICT_CFLAGS)
examples_worker_LDADD = libkvshm.la

EXTRA_DIST += \
	examples/completions.py \
	examples/kv_format.py \
	examples/llama.py \
	examples/prefill.py \
	examples/server.py \
	examples/tp_generate.py
