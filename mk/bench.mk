# kube-vip is measured by the Kubernetes test, which needs its files.
ifneq ($(findstring -kube-vip,$(BENCH_FLAGS)),)
bench: bin/kubernetes.test .cache/release $(FETCHED)/version
endif

.PHONY: bin/kubernetes.test

bin/kubernetes.test:
	$(STATIC) $(GO) test -tags kubernetes -c -o $@ ./e2e/kubernetes
