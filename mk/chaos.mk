# `make test` runs a short chaos with a fixed seed, and a few restarts.
LAYOUT ?= segment
SEED ?= 0
FAULTS ?= 250
SOAK ?= 30m
RESTARTS ?= 500
LONG_TEST = $(STATIC) $(GO) test -count=1 -timeout 0 -v $(AS_ROOT) ./e2e/chaos -layout $(LAYOUT)

.PHONY: chaos soak

chaos: build
	$(LONG_TEST) -run TestChaos -seed $(SEED) -faults $(FAULTS)

soak: build
	$(LONG_TEST) -run LeakNothing -parallel 2 -soak $(SOAK) -restarts $(RESTARTS)
