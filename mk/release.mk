# VERSION=v1.2.3 names a release; the default comes from the commit.
# REPOSITORY=registry.example.com/xdplb also pushes the image there.
RELEASE = bin/release -version '$(VERSION)'
FETCHED := .cache/kubernetes

.PHONY: bin/release image dist test-release test-kubernetes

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

test-kubernetes: bin/release $(FETCHED)/version
	rm -rf .cache/release
	$(RELEASE) -packages -arch $(shell $(GO) env GOARCH) -out .cache/release
	$(STATIC) $(GO) test -tags kubernetes -count=1 -timeout 20m -v -exec '$(SUDO) env XDPLB_TEST_PRIVILEGED=1' \
		./e2e/kubernetes -fetched $(CURDIR)/$(FETCHED) -release $(CURDIR)/.cache/release $(TEST_FLAGS)
