package commitlog

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/reel/reel/internal/vfs"
	"github.com/reel/reel/wire"
)

func openReal(tb testing.TB, o Options) *Log {
	return openIn(tb, NewPool(vfs.OS(), PoolOptions{}), tb.TempDir(), o)
}

func reportMessages(b *testing.B, perOp int) {
	b.ReportMetric(float64(b.N*perOp)/b.Elapsed().Seconds(), "msgs/s")
}

func BenchmarkRelaxedWrite(b *testing.B) {
	for _, count := range []int{1, 100} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			l, batch := openReal(b, Options{Relaxed: true}), numbered(0, count, 100)
			b.SetBytes(int64(len(batch.Bytes())))
			for b.Loop() {
				if _, err := l.Write(batch, 1); err != nil {
					b.Fatal(err)
				}
			}
			reportMessages(b, count)
		})
	}
}

// BenchmarkRelaxedStall reports the slowest writes across segment rolls, at about 100 MB/s.
func BenchmarkRelaxedStall(b *testing.B) {
	l, batch := openReal(b, Options{Relaxed: true, SegmentBytes: 128 << 20}), numbered(0, 100, 100)
	var took []time.Duration
	for began := time.Now(); b.Loop(); {
		time.Sleep(time.Until(began.Add(time.Duration(len(took)) * 100 * time.Microsecond)))
		start := time.Now()
		_, err := l.Write(batch, 1)
		took = append(took, time.Since(start))
		must(b, err)
	}
	slices.Sort(took)
	b.ReportMetric(float64(took[len(took)*999/1000].Microseconds()), "p99.9-µs")
	b.ReportMetric(float64(took[len(took)-1].Microseconds()), "max-µs")
}

func benchmarkDurable(b *testing.B, writers int, batch wire.Batch) {
	l := openReal(b, Options{})
	b.SetBytes(int64(len(batch.Bytes())))
	var (
		mu   sync.Mutex
		wg   sync.WaitGroup
		done atomic.Int64
	)
	for range writers {
		wg.Go(func() {
			for done.Add(1) <= int64(b.N) {
				mu.Lock()
				first, err := l.Write(batch, 1)
				mu.Unlock()
				if err == nil {
					err = l.Wait(context.Background(), first+wire.Offset(batch.Count()))
				}
				if err != nil {
					b.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
	b.StopTimer()
	reportMessages(b, batch.Count())
}

func BenchmarkDurableWrite(b *testing.B) {
	for _, writers := range []int{1, 2, 64} {
		b.Run(fmt.Sprint(writers), func(b *testing.B) { benchmarkDurable(b, writers, numbered(0, 1, 100)) })
	}
}

func BenchmarkSustained(b *testing.B) {
	for _, writers := range []int{1, 4} {
		b.Run(fmt.Sprint(writers), func(b *testing.B) { benchmarkDurable(b, writers, numbered(0, 1024, 1024)) })
	}
}

// BenchmarkPlainSync is what the disk gives to a write and a sync in allocated space.
func BenchmarkPlainSync(b *testing.B) {
	for _, size := range []int{166, 1 << 20} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			f, err := vfs.OS().OpenFile(filepath.Join(b.TempDir(), "plain"), os.O_RDWR|os.O_CREATE)
			must(b, err)
			b.Cleanup(func() { must(b, f.Close()) })
			must(b, f.Allocate(0, int64(b.N*size)))
			data := valueAt(0, size)
			b.SetBytes(int64(size))
			b.ResetTimer()
			for i := range b.N {
				_, err := f.WriteAt(data, int64(i*size))
				must(b, err)
				must(b, f.Sync())
			}
		})
	}
}

func filled(b *testing.B, count int) *Log {
	l, batch := openReal(b, Options{Relaxed: true}), numbered(0, count, 100)
	for l.Bytes() < 64<<20 {
		_, err := l.Write(batch, timeAt(l.Written()))
		must(b, err)
	}
	return l
}

func BenchmarkRead(b *testing.B) {
	for _, c := range []struct{ perBatch, perRead int }{{1, 1}, {1, 1000}, {100, 1000}} {
		b.Run(fmt.Sprintf("%d a batch, %d a read", c.perBatch, c.perRead), func(b *testing.B) {
			l := filled(b, c.perBatch)
			r, o := l.NewReader(), wire.Offset(0)
			for b.Loop() {
				run, err := r.Read(o, c.perRead, 1<<20)
				if err != nil {
					b.Fatal(err)
				}
				o = run.Offsets.End % l.Committed()
				run.Release()
			}
			reportMessages(b, c.perRead)
		})
	}
}

func BenchmarkFind(b *testing.B) {
	l := filled(b, 1)
	for b.Loop() {
		o := rand.N(l.Committed())
		wantFind(b, l, timeAt(o), o)
	}
}
