# Holds this tree against the last release, which it builds from the repository's history.
# CONTRIBUTING.md says what to do after the next release.
LAST_RELEASE := 309003c
RELEASE_TREE := .cache/compat/$(LAST_RELEASE)
APIDIFF := $(CURDIR)/bin/apidiff
MODULE := github.com/xdplb/xdplb

.PHONY: test-compat test-api record-release bin/apidiff

$(RELEASE_TREE)/bin/xdplb:
	@git cat-file -e '$(LAST_RELEASE)^{commit}' 2>/dev/null || { \
		echo 'The last release, commit $(LAST_RELEASE), is not in this checkout. Use a git clone, and if it is shallow run `git fetch --unshallow`.' >&2; \
		exit 1; }
	rm -rf $(RELEASE_TREE) && mkdir -p $(RELEASE_TREE)
	git archive $(LAST_RELEASE) | tar -x -C $(RELEASE_TREE)
	$(STATIC) $(GO) -C $(RELEASE_TREE) build -buildvcs=false -ldflags '-X $(MODULE)/control/version.release=$(LAST_RELEASE)' -o bin/xdplb ./cmd/xdplb

bin/apidiff:
	$(STATIC) $(GO) build -o $@ golang.org/x/exp/cmd/apidiff

$(RELEASE_TREE)/bin/api: $(RELEASE_TREE)/bin/xdplb | bin/apidiff
	cd $(RELEASE_TREE) && $(STATIC) $(APIDIFF) -m -w bin/api.new $(MODULE) && mv bin/api.new bin/api

# apidiff exits with 0 whatever it finds.
test-api: $(RELEASE_TREE)/bin/api bin/apidiff
	$(STATIC) $(APIDIFF) -m -incompatible $< $(MODULE) >bin/api-changes
	@if [ -s bin/api-changes ]; then echo 'These changes break the Go API of release $(LAST_RELEASE):'; cat bin/api-changes; exit 1; fi

test-compat record-release: TEST_ENV = XDPLB_TEST_RELEASE=$(CURDIR)/$(RELEASE_TREE)

test-compat: build test-api
	$(STATIC) $(GO) test -count=1 $(AS_ROOT) ./loader -run ReleasedSchema
	$(STATIC) $(GO) test -count=1 -parallel 4 $(AS_ROOT) ./e2e/compat $(TEST_FLAGS)

record-release: $(RELEASE_TREE)/bin/xdplb
	$(STATIC) $(GO) test -count=1 $(AS_ROOT) ./loader -run ReleasedSchema -record
	$(STATIC) $(GO) test -count=1 $(AS_ROOT) ./e2e/compat -run Interface -record
