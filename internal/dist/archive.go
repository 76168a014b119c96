package main

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"io/fs"
	"strings"
	"testing/fstest"
	"time"
)

// archive is the release for one platform.
type archive struct {
	version, platform string
	time              time.Time
	files             []file
}

type file struct {
	name string
	mode fs.FileMode
	data []byte
}

func (a archive) forWindows() bool { return strings.HasPrefix(a.platform, "windows/") }

// pack returns the archive's name and bytes. It unpacks to one directory.
func (a archive) pack() (name string, data []byte, err error) {
	name = "reel_" + a.version + "_" + strings.ReplaceAll(a.platform, "/", "_")
	tree := fstest.MapFS{name: {Mode: fs.ModeDir | 0o755, ModTime: a.time}}
	for _, f := range a.files {
		tree[name+"/"+f.name] = &fstest.MapFile{Data: f.data, Mode: f.mode, ModTime: a.time}
	}
	var out bytes.Buffer
	if a.forWindows() {
		name, err = name+".zip", writeZip(&out, tree)
	} else {
		name, err = name+".tar.gz", writeTar(&out, tree)
	}
	return name, out.Bytes(), err
}

func writeZip(to io.Writer, tree fs.FS) error {
	w := zip.NewWriter(to)
	return errors.Join(w.AddFS(tree), w.Close())
}

func writeTar(to io.Writer, tree fs.FS) error {
	compressed := gzip.NewWriter(to)
	w := tar.NewWriter(compressed)
	return errors.Join(w.AddFS(tree), w.Close(), compressed.Close())
}
