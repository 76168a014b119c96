package engine_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/reel/reel/engine"
)

func TestStrayFilesDoNotKeepADirectoryFromUse(t *testing.T) {
	dir, dest := t.TempDir(), t.TempDir()
	for _, name := range []string{"lost+found", ".DS_Store", ".gitkeep"} {
		equal(t, errors.Join(os.Mkdir(filepath.Join(dir, name), 0o700), os.Mkdir(filepath.Join(dest, name), 0o700)), nil)
	}
	e := must(engine.Open(dir, engine.Options{}))
	equal(t, errors.Join(e.Backup(t.Context(), dest), e.Close()), nil)

	// A name that reads as a number is still not a topic's.
	equal(t, os.Mkdir(filepath.Join(dest, "topics", "bad"), 0o700), nil)
	equal(t, must(engine.Open(dest, engine.Options{MustExist: true})).Close(), nil)
}

func TestABackupStaysOutOfTheEnginesOwnFiles(t *testing.T) {
	t.Chdir(t.TempDir())
	e := must(engine.Open("data", engine.Options{}))
	for _, dest := range []string{"data/topics", "data/topics/0000000000000001", "data/x/../state/copy"} {
		if err := e.Backup(t.Context(), dest); !errors.Is(err, engine.ErrInvalid) {
			t.Errorf("a backup to %s gave %v", dest, err)
		}
	}
	equal(t, errors.Join(e.Backup(t.Context(), "data/topics-copy"), e.Close()), nil)
}
