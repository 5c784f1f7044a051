EXTRA_DIST += \
	scripts/check \
	scripts/check-abi \
	scripts/check-circles \
	scripts/check-dist \
	scripts/check-engines \
	scripts/check-gpu \
	scripts/check-protocol \
	scripts/demo \
	scripts/fuzz \
	scripts/lib.sh \
	scripts/python_reference.py
