dist_doc_DATA += \
	docs/architecture.md \
	docs/events.md \
	docs/eviction.md \
	docs/glossary.md \
	docs/gpu.md \
	docs/hosts.md \
	docs/installing.md \
	docs/integrating.md \
	docs/kinds.md \
	docs/layout.md \
	docs/limits.md \
	docs/operating.md \
	docs/performance.md \
	docs/pipeline.md \
	docs/python-reference.md \
	docs/python.md \
	docs/recovery.md \
	docs/remote.md \
	docs/replay.md \
	docs/serving.md \
	docs/size.svg \
	docs/store.md \
	docs/transfers.md \
	docs/troubleshooting.md \
	docs/tutorial.md \
	docs/vllm.md
