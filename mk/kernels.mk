# Needs Debian with qemu-system-x86, qemu-system-arm, xz-utils and cpio, but no root.
# TEST_FLAGS='-run /6.12-amd64 -only Bond' narrows it to a guest and to some tests.
.PHONY: test-kernels

test-kernels:
	$(STATIC) $(GO) test -tags kernels -count=1 -timeout 45m -v ./e2e/kernels $(TEST_FLAGS)
