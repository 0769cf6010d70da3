# make install, make uninstall: under $(DESTDIR)$(PREFIX).        make dist: the source archive, in the build folder.
# There is no bin/train: the name is too common for a shared folder, and `lockstep train` is the same program.
PREFIX ?= /usr/local
VERSION := $(shell sed -n 's/^.define LOCKSTEP_VERSION "\(.*\)"/\1/p' base/version.h)
INSTALLED = $(DESTDIR)$(PREFIX)

.PHONY: install uninstall dist check-install
install: all
	install -D -m 755 $(BUILD)/lockstep "$(INSTALLED)/bin/lockstep"
	@for object in $(CUDA_OBJECT) $(NCCL_OBJECT) $(CUDNN_OBJECT); do \
	    [ ! -e $$object ] || install -v -D -m 644 -t "$(INSTALLED)/lib/lockstep" $$object || exit; done
	@find configs -type f | while read -r file; do install -D -m 644 $$file "$(INSTALLED)/share/lockstep/$$file" || exit; done
	install -D -m 644 -t "$(INSTALLED)/share/doc/lockstep" LICENSE $(wildcard README.md)
	install -D -m 644 -t "$(INSTALLED)/share/doc/lockstep/docs" docs/*.md docs/*.svg

uninstall:
	rm -rf $(foreach folder,bin lib share share/doc,"$(INSTALLED)/$(folder)/lockstep")

# From a clone, the files that git tracks; from an archive, what the archive held.
dist:
	@mkdir -p $(BUILD)
	@if [ -e .git ]; then git ls-files; else find $(FOLDERS) Makefile LICENSE *.md .clang-* .gitignore -type f; fi | \
	    LC_ALL=C sort | tar -czf $(BUILD)/lockstep-$(VERSION).tar.gz --owner=0 --group=0 --numeric-owner \
	    --transform 's,^,lockstep-$(VERSION)/,S' -T -
	@echo "wrote $(BUILD)/lockstep-$(VERSION).tar.gz"

# Builds the archive from nothing, so it is too slow for `make test`.
check-install: all dist $(BUILD)/tests/front/test_install
	@LOCKSTEP_BUILD=$(abspath $(BUILD)) LOCKSTEP_ARCHIVE=$(abspath $(BUILD))/lockstep-$(VERSION).tar.gz \
	    tests/run $(BUILD)/tests/front/test_install
