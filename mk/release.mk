# VERSION=v1.2.3 names a release; the default comes from the commit.
# REPOSITORY=registry.example.com/xdplb also pushes the image there.
RELEASE = bin/release -version '$(VERSION)'
FETCHED := .cache/kubernetes
# The minor version before that of fetch.sh.
PREVIOUS_KUBERNETES := 1.33.4

.PHONY: bin/release image dist test-release test-kubernetes test-kubeadm-upgrade .cache/release

bin/release:
	$(STATIC) $(GO) build -o $@ ./release

image: bin/release
	$(RELEASE) -push '$(REPOSITORY)'

dist: bin/release
	rm -rf dist
	$(RELEASE) -packages -push '$(REPOSITORY)'

test-release:
	release/reproduce.sh

$(FETCHED)/version: e2e/kubernetes/fetch.sh
	$< $(FETCHED)

$(FETCHED)-previous/version: e2e/kubernetes/fetch.sh mk/release.mk
	$< $(FETCHED)-previous $(PREVIOUS_KUBERNETES)

.cache/release: bin/release
	rm -rf $@
	$(RELEASE) -packages -arch $(shell $(GO) env GOARCH) -out $@

KUBERNETES_TEST = $(STATIC) $(GO) test -tags kubernetes -count=1 -timeout 20m -v -exec '$(SUDO) env XDPLB_TEST_PRIVILEGED=1' \
	./e2e/kubernetes -release $(CURDIR)/.cache/release

test-kubernetes: .cache/release $(FETCHED)/version
	$(KUBERNETES_TEST) -fetched $(CURDIR)/$(FETCHED) $(TEST_FLAGS)

test-kubeadm-upgrade: .cache/release $(FETCHED)/version $(FETCHED)-previous/version
	$(KUBERNETES_TEST) -fetched $(CURDIR)/$(FETCHED)-previous -upgrade-to $(CURDIR)/$(FETCHED) -run TestUpgrade $(TEST_FLAGS)
