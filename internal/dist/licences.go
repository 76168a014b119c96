package main

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// dependency is a module that is linked into the command.
type dependency struct {
	module string
	// legalFiles are the module's licences and notices, by their paths within it.
	// They come from the directory of each linked package, and from those above
	// it.
	legalFiles map[string][]byte
}

var (
	licenceFile = regexp.MustCompile(`(?i)^(licen[cs]e|copying)(\.txt|\.md)?$`)
	noticeFile  = regexp.MustCompile(`(?i)^(notice|patents)(\.txt|\.md)?$`)
)

// linked returns what is linked on any of the platforms, the Go runtime first.
func linked(platforms []string) ([]dependency, error) {
	root, err := goFor(platforms[0], "env", "GOROOT")
	if err != nil {
		return nil, err
	}
	root = strings.TrimSpace(root)
	const runtime = "Go, and its standard library"
	modules := map[string]map[string][]byte{runtime: {}}
	err = collectLegalFiles(modules[runtime], root, root)
	for _, platform := range platforms {
		packages, listErr := goFor(platform, "list", "-deps", "-f", "{{if and .Module (not .Module.Main)}}{{.Module.Path}}\t{{.Module.Dir}}\t{{.Dir}}{{end}}", command)
		err = errors.Join(err, listErr)
		for line := range strings.Lines(packages) {
			f := strings.Split(strings.TrimSpace(line), "\t")
			if modules[f[0]] == nil {
				modules[f[0]] = make(map[string][]byte)
			}
			err = errors.Join(err, collectLegalFiles(modules[f[0]], f[1], f[2]))
		}
	}
	var dependencies []dependency
	for _, module := range slices.Sorted(maps.Keys(modules)) {
		dependencies = append(dependencies, dependency{module, modules[module]})
	}
	return dependencies, err
}

// collectLegalFiles adds the licences and notices in dir, and in those above it up to root.
func collectLegalFiles(legalFiles map[string][]byte, root, dir string) error {
	entries, err := os.ReadDir(dir)
	for _, e := range entries {
		if err == nil && !e.IsDir() && (licenceFile.MatchString(e.Name()) || noticeFile.MatchString(e.Name())) {
			path := filepath.Join(dir, e.Name())
			legalFiles[filepath.ToSlash(strings.TrimPrefix(path, root))], err = os.ReadFile(path)
		}
	}
	if err != nil || len(dir) <= len(root) {
		return err
	}
	return collectLegalFiles(legalFiles, root, filepath.Dir(dir))
}

// licences returns the names of the dependency's licences. It fails on a text that
// it does not recognise, so that someone reads that text.
func (c dependency) licences() ([]string, error) {
	var names []string
	for path, data := range c.legalFiles {
		if !licenceFile.MatchString(filepath.Base(path)) {
			continue
		}
		text, had := strings.Join(strings.Fields(string(data)), " "), len(names)
		if strings.Contains(text, "Apache License Version 2.0") {
			names = append(names, "Apache-2.0")
		}
		if strings.Contains(text, "Permission is hereby granted, free of charge") {
			names = append(names, "MIT")
		}
		if strings.Contains(text, "Redistribution and use in source and binary forms") {
			if strings.Contains(text, "endorse or promote") {
				names = append(names, "BSD-3-Clause")
			} else {
				names = append(names, "BSD-2-Clause")
			}
		}
		if len(names) == had {
			return nil, fmt.Errorf("%s%s is not a known licence", c.module, path)
		}
	}
	if len(names) == 0 {
		return nil, fmt.Errorf("%s has no licence", c.module)
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

const noticeHead = `Reel
Copyright 2026 The Reel Authors

Licensed under the Apache License, Version 2.0: see LICENSE.

The reel command, built without cgo, links the following on one platform or
another. Each keeps its own licence. Their licences and notices are reproduced
in THIRD_PARTY, which comes in every archive of the command.

`

// notice returns what NOTICE should say.
func notice(dependencies []dependency) ([]byte, error) {
	text := []byte(noticeHead)
	for _, c := range dependencies {
		names, err := c.licences()
		if err != nil {
			return nil, err
		}
		text = fmt.Appendf(text, "  %-38s %s\n", c.module, strings.Join(names, ", "))
	}
	return text, nil
}

// accompanyingFiles returns the files that go with the program.
func accompanyingFiles(root string, platforms []string) ([]file, error) {
	dependencies, err := linked(platforms)
	var texts bytes.Buffer
	for _, c := range dependencies {
		for _, path := range slices.Sorted(maps.Keys(c.legalFiles)) {
			fmt.Fprintf(&texts, "======== %s: %s\n\n%s\n", c.module, path[1:], c.legalFiles[path])
		}
	}
	files := []file{{"THIRD_PARTY", 0o644, texts.Bytes()}}
	for _, name := range []string{"LICENSE", "NOTICE"} {
		data, readErr := os.ReadFile(filepath.Join(root, name))
		files, err = append(files, file{name, 0o644, data}), errors.Join(err, readErr)
	}
	return files, err
}
