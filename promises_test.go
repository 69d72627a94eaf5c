package leaselock_test

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/events"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// These test that calls keep the deadlines and the retries that their doc comments state.

func TestWordOfADeadHolderLastsUntilCodeHasRun(t *testing.T) {
	for name, takeOverUnused := range map[string]func(e *env){
		"a refused All": func(e *env) {
			e.at("z").blocked()
			a := e.peer("a")
			wantHeld(e.T, leaselock.TryDo(e.Context(),
				leaselock.All(a.lock(leaselock.WithDeleteOnRelease()), a.lockOn("z")), nothing), "blocker")
		},
		"a turn that nobody uses": func(e *env) {
			e.peer("a").claim("dead", leaselock.WithTTL(time.Second))
			l, asked := e.peer("a").lock(), false
			e.waitlisted(true, func(ctx context.Context, _ string) error {
				if asked {
					return nil
				}
				asked = true
				return leaselock.TryDo(ctx, l, nothing)
			}).add("request")
			time.Sleep(2 * time.Second)
		},
	} {
		t.Run(name, func(t *testing.T) {
			inVirtualTime(t, func(e *env) {
				e.peer("a").claim("dead", leaselock.WithTTL(time.Second))
				time.Sleep(time.Minute)
				takeOverUnused(e)
				equal(e.T, "holder", e.holder(), "")
				for _, want := range []string{"dead", ""} {
					must(e.T, leaselock.Do(e.Context(), e.peer("b").lock(), func(ctx context.Context) error {
						holder, _ := leaselock.Abandoned(ctx)
						equal(e.T, "abandoned by", holder, want)
						return nil
					}))
				}
			})
		})
	}
}

func TestAllKeepsItsDeadlineWhenTheServerHangs(t *testing.T) {
	inMemory(t, func(e *env) {
		e.at("d").blocked()
		a := e.peer("a")
		time.AfterFunc(time.Second, func() { a.tap.Set(testenv.Call.Swallow) })
		start := time.Now()
		_, err := leaselock.All(a.lockOn("a"), a.lockOn("b"), a.lockOn("c"), a.lockOn("d")).
			Acquire(e.within(2 * time.Second))
		wantErr(e.T, err, context.DeadlineExceeded)
		atMost(e.T, "the time taken", time.Since(start), 3*time.Second)
		a.tap.Set(nil)
		time.Sleep(10 * time.Second)
		equal(e.T, "holders", e.at("a").holder()+e.at("b").holder()+e.at("c").holder(), "")
	})
}

func TestAcquireKeepsWaitingWhenItCannotConfirmASlowGrant(t *testing.T) {
	inMemory(t, func(e *env) {
		a := e.peer("a")
		a.tap.Once("create", func(c testenv.Call) (*http.Response, error) {
			resp, err := c.Send()
			a.during(9500*time.Millisecond, failWith(apierrors.NewServiceUnavailable("down")))
			time.Sleep(5500 * time.Millisecond)
			return resp, err
		})
		must(e.T, leaselock.Do(e.Context(), a.lock(), nothing))
	})
}

func TestRetryAfterIsHeededAndReported(t *testing.T) {
	inMemory(t, func(e *env) {
		a := e.peer("a")
		a.tap.Set(func(c testenv.Call) (*http.Response, error) {
			resp, err := c.Fail(apierrors.NewTooManyRequests("slow down", 32))
			resp.Header.Set("Retry-After", "32")
			return resp, err
		})
		start := time.Now()
		wantAPI(e.T, leaselock.TryDo(e.Context(), a.lock(), nothing), apierrors.IsTooManyRequests)
		equal(e.T, "the time that a try takes", time.Since(start), 0)
		_, err := a.lock().Acquire(e.within(time.Minute))
		wantAPI(e.T, err, apierrors.IsTooManyRequests)
		equal(e.T, "requests", a.tap.Count(), 3)
	})
}

func TestListGoesOnAfterItsTokenHasExpired(t *testing.T) {
	inMemory(t, func(e *env) {
		a := e.peer("a")
		a.claim("a", anHour)
		a.tap.Set(func(c testenv.Call) (*http.Response, error) {
			if c.Req.URL.Query().Get("continue") == "fresh" {
				return c.Send()
			}
			expired := apierrors.NewResourceExpired("the token is too old")
			expired.ErrStatus.Continue = "fresh"
			return c.Fail(expired)
		})
		equal(e.T, "listed", a.list(nil), "pool=a")
	})
}

func TestAClientsPanicIsLoggedWithItsStack(t *testing.T) {
	inMemory(t, func(e *env) {
		var log logBook
		a := e.peer("a", leaselock.WithLogger(log.logger()))
		a.tap.Set(func(testenv.Call) (*http.Response, error) { panic("boom") })
		panics(e.T, "Claim", func() { _ = a.tryClaim("a", anHour) })
		says(e.T, "the log", log.String(), "boom", "promises_test.go")
	})
}

func TestAnEventsNoteFitsWhateverTheNames(t *testing.T) {
	inMemory(t, func(e *env) {
		recorder, name := events.NewFakeRecorder(1), strings.Repeat("\U000e0001", 256)
		a := e.peer("a", leaselock.WithEvents(recorder))
		a.claim(name, anHour)
		a.claim(name[4:], anHour, takeOverFrom(name))
		atMost(e.T, "bytes", len(<-recorder.Events), 1024)
	})
}

func TestSixtyFourSharesSurviveFiveSecondsOfOutageAndReleaseAtOnce(t *testing.T) {
	inMemory(t, func(e *env) {
		a := e.peer("a")
		l := a.reader()
		var holds []context.Context
		for range 64 {
			holds = append(holds, e.acquire(e.Context(), l))
			time.Sleep(50 * time.Millisecond)
		}
		a.during(5*time.Second, testenv.Call.Swallow)
		time.Sleep(11 * time.Second)
		start := time.Now()
		for _, held := range holds {
			must(e.T, l.Release(held))
		}
		equal(e.T, "the time to release", time.Since(start), 0)
	})
}
