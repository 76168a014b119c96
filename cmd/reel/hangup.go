package main

import (
	"log/slog"
	"os"
	"os/signal"
	"syscall"
)

// surviveHangups keeps SIGHUP from ending a server, until stop is called. Operators send
// it to have files read again, and so do log rotation and a terminal that closes.
func surviveHangups(log *slog.Logger) (stop func()) {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	go func() {
		for range hangups {
			log.Warn("ignoring SIGHUP: restart to read files again, or send SIGTERM to stop")
		}
	}()
	return func() {
		signal.Stop(hangups)
		close(hangups)
	}
}
