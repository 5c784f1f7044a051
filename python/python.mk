EXTRA_DIST += \
	python/generate_declarations.py \
	python/kvshm/__init__.py \
	python/kvshm/__main__.py \
	python/kvshm/_declarations.pyi \
	python/kvshm/_event_loop.py \
	python/kvshm/_library.py \
	python/kvshm/aio.py \
	python/kvshm/arrays.py \
	python/kvshm/errors.py \
	python/kvshm/inspector.py \
	python/kvshm/launch.py \
	python/kvshm/leader.py \
	python/kvshm/options.py \
	python/kvshm/py.typed \
	python/kvshm/records.py \
	python/kvshm/sched.py \
	python/kvshm/vllm/__init__.py \
	python/kvshm/vllm/config.py \
	python/kvshm/vllm/manager.py \
	python/kvshm/vllm/scheduler.py \
	python/kvshm/worker.py
