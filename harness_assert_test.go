package leaselock_test

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

func must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func equal[T comparable](tb testing.TB, what string, got, want T) {
	tb.Helper()
	if got != want {
		tb.Fatalf("%s = %v, want %v", what, got, want)
	}
}

func above[T cmp.Ordered](tb testing.TB, what string, got, floor T) {
	tb.Helper()
	if got <= floor {
		tb.Fatalf("%s = %v, want more than %v", what, got, floor)
	}
}

func atMost[T cmp.Ordered](tb testing.TB, what string, got, limit T) {
	tb.Helper()
	if got > limit {
		tb.Fatalf("%s = %v, want at most %v", what, got, limit)
	}
}

func sameTime(tb testing.TB, what string, got, want time.Time) {
	tb.Helper()
	if !got.Equal(want) {
		tb.Fatalf("%s = %v, want %v", what, got, want)
	}
}

func matches(tb testing.TB, what, got, pattern string) {
	tb.Helper()
	if !regexp.MustCompile(pattern).MatchString(got) {
		tb.Fatalf("%s = %q, want a match for %s", what, got, pattern)
	}
}

func between(tb testing.TB, what string, got, lowest, highest time.Duration) {
	tb.Helper()
	if got < lowest || got > highest {
		tb.Fatalf("%s = %v, want %v to %v", what, got, lowest, highest)
	}
}

func wantErr(tb testing.TB, err error, targets ...error) {
	tb.Helper()
	for _, target := range targets {
		if !errors.Is(err, target) {
			tb.Fatalf("got the error %v, want one that matches %q", err, target)
		}
	}
}

// wantAPI checks an error with one of apierrors' predicates, and that its text has each phrase.
func wantAPI(tb testing.TB, err error, is func(error) bool, phrases ...string) {
	tb.Helper()
	if !is(err) {
		tb.Fatalf("got the wrong sort of error: %v", err)
	}
	for _, phrase := range phrases {
		if !strings.Contains(err.Error(), phrase) {
			tb.Fatalf("the error %q does not say %q", err, phrase)
		}
	}
}

func wantHeld(tb testing.TB, err error, holder string) leaselock.HeldError {
	tb.Helper()
	var held *leaselock.HeldError
	if !errors.As(err, &held) || !errors.Is(err, leaselock.ErrHeld) || held.Holder != holder {
		tb.Fatalf("got the error %v, want held by %q", err, holder)
	}
	between(tb, "RetryAfter", held.RetryAfter, 100*time.Millisecond, time.Minute)
	return *held
}

func token(ctx context.Context) int64 {
	n, _ := leaselock.Token(ctx)
	return n
}

// together runs f(0) to f(n-1) at once, and waits for them.
func together(n int, f func(i int)) {
	var wg sync.WaitGroup
	begin := make(chan struct{})
	for i := range n {
		wg.Go(func() {
			<-begin
			f(i)
		})
	}
	close(begin)
	wg.Wait()
}

// logBook collects what is logged at V(0).
type logBook struct {
	mu    sync.Mutex
	lines []string
}

func (b *logBook) logger() logr.Logger {
	return funcr.New(func(_, line string) {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.lines = append(b.lines, line)
	}, funcr.Options{})
}

func (b *logBook) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Join(b.lines, "\n")
}

// await waits for the log to have text n times. A loss is logged only after the holder has been told.
func (b *logBook) await(tb testing.TB, text string, n int) {
	tb.Helper()
	testenv.Eventually(tb, "the log to say "+text, func() bool { return strings.Count(b.String(), text) >= n })
	equal(tb, "lines that say "+text, strings.Count(b.String(), text), n)
}

func says(tb testing.TB, what, text string, phrases ...string) {
	tb.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			tb.Fatalf("%s is %q, which does not say %q", what, text, phrase)
		}
	}
}

func failed(err error) bool { return err != nil }

func nothing(context.Context) error { return nil }

// These are hooks for a peer's tap.
