package observe

import (
	"io"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr/funcr"
)

// logTimes returns an Observer, and a function that gives the times from now at which it has logged.
func logTimes() (Observer, func() []time.Duration) {
	var mu sync.Mutex
	var times []time.Duration
	began := time.Now()
	logger := funcr.New(func(_, _ string) {
		mu.Lock()
		defer mu.Unlock()
		times = append(times, time.Since(began))
	}, funcr.Options{})
	return Observer{Logger: logger}, func() []time.Duration {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(times)
	}
}

func wantSeconds(t *testing.T, got []time.Duration, seconds ...int) {
	t.Helper()
	if !slices.EqualFunc(got, seconds, func(d time.Duration, s int) bool { return d == time.Duration(s)*time.Second }) {
		t.Fatalf("logged after %v, want after %v seconds", got, seconds)
	}
}

func TestALongWaitIsLoggedAtAFallingRateUntilItEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o, times := logTimes()
		stop := o.LongWait(t.Context(), time.Minute, func() Wait { return Wait{} })
		time.Sleep(40 * time.Minute)
		stop()
		time.Sleep(time.Hour)
		wantSeconds(t, times(), 61, 181, 421, 901, 1501, 2101)
	})
}

func TestAnOutageIsLoggedAtAFallingRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o, times := logTimes()
		failed := o.Unreachable(t.Context())
		for range 2000 {
			failed(io.EOF)
			time.Sleep(time.Second)
		}
		wantSeconds(t, times(), 0, 10, 30, 70, 150, 310, 630, 1230, 1830)
	})
}

func TestAQuotedNameIsCutToFitAnEvent(t *testing.T) {
	for name, want := range map[string]string{
		"pod-1":                           `"pod-1"`,
		strings.Repeat("x", 1000):         `"` + strings.Repeat("x", 100) + `"`,
		strings.Repeat("\u2028", 100):     `"` + strings.Repeat(`\u2028`, 50) + `"`,
		strings.Repeat("\U000e0001", 100): `"` + strings.Repeat(`\U000e0001`, 25) + `"`,
	} {
		if got := quote(name); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
