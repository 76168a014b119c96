package raftgroup

import (
	"context"
	"fmt"
	"log/slog"
)

// raftLogger gives Raft a slog.Logger. What Raft logs as info or warning is routine, so
// it becomes debug output. Raft must not go on after Fatal or Panic, so both panic,
// and [Group.run] recovers.
type raftLogger struct{ *slog.Logger }

func (l raftLogger) logf(level slog.Level, format string, v ...any) {
	if ctx := context.Background(); l.Enabled(ctx, level) {
		l.Log(ctx, level, "raft", "says", fmt.Sprintf(format, v...))
	}
}

func (l raftLogger) Debug(...any)                     {}
func (l raftLogger) Debugf(string, ...any)            {}
func (l raftLogger) Info(v ...any)                    { l.Infof("%s", fmt.Sprint(v...)) }
func (l raftLogger) Infof(format string, v ...any)    { l.logf(slog.LevelDebug, format, v...) }
func (l raftLogger) Warning(v ...any)                 { l.Info(v...) }
func (l raftLogger) Warningf(format string, v ...any) { l.Infof(format, v...) }
func (l raftLogger) Error(v ...any)                   { l.Errorf("%s", fmt.Sprint(v...)) }
func (l raftLogger) Errorf(format string, v ...any)   { l.logf(slog.LevelError, format, v...) }
func (l raftLogger) Fatal(v ...any)                   { l.Panic(v...) }
func (l raftLogger) Fatalf(format string, v ...any)   { l.Panicf(format, v...) }
func (l raftLogger) Panic(v ...any)                   { panic(fmt.Sprint(v...)) }
func (l raftLogger) Panicf(format string, v ...any)   { panic(fmt.Sprintf(format, v...)) }
