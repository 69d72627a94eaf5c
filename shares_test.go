package leaselock_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// shares returns "holder:slot" for each share on the Lease.
func (e *env) shares() string {
	e.Helper()
	var all []string
	for _, s := range e.peer("observer").inspect().Shares {
		all = append(all, fmt.Sprint(s.Holder, ":", s.Slot))
	}
	return strings.Join(all, " ")
}

func (p *peer) claimShare(holder string, limit int) leaselock.Status {
	p.e.Helper()
	return p.claim(holder, leaselock.WithoutExpiry(), leaselock.WithLimit(limit))
}

func TestASemaphoreKeepsItsLimitAndItsSlots(t *testing.T) {
	conformance(t, func(e *env) {
		const limit = 3
		var mu sync.Mutex
		var lastToken [limit]int64
		var inUse [limit]bool
		a := e.peer("a")
		locks := []*leaselock.Lock{a.semaphore(limit), a.semaphore(limit), a.semaphore(limit), a.semaphore(limit)}
		locks = append(locks, e.peer("b").semaphore(limit), e.peer("c").semaphore(limit))
		together(len(locks), func(i int) {
			for range 4 {
				if err := leaselock.Do(e.Context(), locks[i], func(ctx context.Context) error {
					slot, _ := locks[i].Slot(ctx)
					mu.Lock()
					clash := inUse[slot] || token(ctx) <= lastToken[slot]
					inUse[slot], lastToken[slot] = true, token(ctx)
					mu.Unlock()
					time.Sleep(30 * time.Millisecond)
					mu.Lock()
					defer mu.Unlock()
					inUse[slot] = false
					if clash {
						return errors.New("two shares in one slot, or a token that did not rise")
					}
					return nil
				}); err != nil {
					e.Error(err)
				}
			}
		})
		equal(e.T, "holder", e.holder(), "")
	})
}

func TestAShareIsReentrant(t *testing.T) {
	everywhere(t, func(e *env) {
		a := e.peer("a")
		l := a.semaphore(1)
		held := e.acquire(e.Context(), l)
		writer := e.start(e.Context(), e.peer("writer").lock())
		e.queued("writer")
		inner := e.acquire(held, a.reader()) // It takes no second permit, and does not wait behind the writer.
		equal(e.T, "depth", leaselock.Depth(inner), 2)
		equal(e.T, "shares", e.shares(), "a:0")
		_, err := a.lock().Acquire(inner)
		wantAPI(e.T, err, isInvalid, "wait for itself")
		must(e.T, l.Release(inner))
		must(e.T, l.Release(held))
		e.granted(writer)
	})
}

func TestAWriterThatAlsoReadsKeepsOthersOutUntilBothAreReleased(t *testing.T) {
	everywhere(t, func(e *env) {
		a := e.peer("a")
		writing := e.acquire(e.Context(), a.lock())
		reading := e.acquire(writing, a.reader())
		_, hasSlot := a.reader().Slot(reading)
		equal(e.T, "it has a slot", hasSlot, false)
		next := e.start(e.Context(), e.peer("b").lock())
		e.queued("b")
		must(e.T, a.lock().Release(writing))
		e.waiting(next)
		must(e.T, a.reader().Release(reading))
		e.granted(next)
	})
}

func TestAClaimKeepsOneSlotAcrossRestarts(t *testing.T) {
	conformance(t, func(e *env) {
		for range 2 {
			for slot, node := range []string{"n0", "n1"} {
				s := e.peer("restarted").claimShare(node, 2)
				equal(e.T, "its Status", fmt.Sprintf("%s %d/%d %v", s.Holder, s.Slot, s.Limit, s.Shares),
					fmt.Sprintf("%s %d/2 []", node, slot))
			}
			s, err := e.peer("restarted").Claim(e.Context(), e.key, "n2", anHour, leaselock.WithLimit(2))
			wantHeld(e.T, err, "n0")
			equal(e.T, "the Lease's Status", fmt.Sprint(s.Holder, " ", s.Limit, len(s.Shares)), "leaselock-shares 2 2")
		}
		a := e.peer("a")
		wantAPI(e.T, a.extend("n0", anHour), isInvalid, "WithLimit")
		wantErr(e.T, a.extend("n2", anHour, leaselock.WithLimit(2)), leaselock.ErrNotHeld)
		must(e.T, a.extend("n1", anHour, leaselock.WithLimit(2)))
		for range 2 {
			must(e.T, a.unclaim("n0"))
		}
		a.claimShare("n2", 2)
		equal(e.T, "shares", e.shares(), "n2:0 n1:1")

		a.claim("n3", anHour, leaselock.WithLimit(2), takeOverFrom("n1"))
		seen := a.inspect()
		must(e.T, a.ForceRelease(e.Context(), seen.Shares[0]))
		a.claimShare("n2", 2) // The same name and slot, but a later share.
		must(e.T, a.ForceRelease(e.Context(), seen))
		equal(e.T, "shares", e.shares(), "n2:0")
		must(e.T, a.unclaim("n2", leaselock.WithDeleteOnRelease()))
		equal(e.T, "Lease", e.lease(), nil)
	})
}

func TestCallersMayDisagreeOnTheLimit(t *testing.T) {
	everywhere(t, func(e *env) {
		a := e.peer("a")
		for _, node := range []string{"n0", "n1", "n2"} {
			a.claimShare(node, 3)
		}
		a.claimShare("n0", 1) // Lowering it evicts nobody, and each keeps a slot below its limit.
		equal(e.T, "the last one's limit", a.claimShare("n2", 1).Limit, 3)
		equal(e.T, "shares", e.shares(), "n0:0 n1:1 n2:2")

		waiters := []*attempt{
			e.start(e.Context(), e.peer("w").semaphore(5)), e.start(e.Context(), e.peer("w").semaphore(5)),
		}
		e.queued("w", "w")
		for _, node := range []string{"n0", "n1", "n2"} {
			e.waiting(waiters[0])
			a.claimShare(node, 5)
		}
		e.granted(waiters[0])
		e.granted(waiters[1])
	})
}

func TestTheLimitEndsWithItsHolders(t *testing.T) {
	everywhere(t, func(e *env) {
		must(e.T, leaselock.Do(e.Context(), e.peer("a").semaphore(1), nothing))
		e.peer("a").claim("dead", leaselock.WithTTL(time.Second), leaselock.WithLimit(1))
		for range 3 {
			e.acquire(e.Context(), e.peer("b").semaphore(3))
		}
		equal(e.T, "shares", e.shares(), "b:0 b:1 b:2")
	})
}

func TestEachShareExpiresByItself(t *testing.T) {
	inVirtualTime(t, func(e *env) {
		live := e.acquire(e.Context(), e.peer("live").semaphore(3, leaselock.WithTTL(3*time.Second)))
		dead := e.acquire(e.Context(),
			e.peer("dead").semaphore(3, leaselock.WithTTL(20*time.Second), leaselock.WithoutKeepAlive()))
		e.peer("long").claim("long", anHour, leaselock.WithLimit(3))
		start := time.Now()
		next := e.acquire(e.Context(), e.peer("next").semaphore(3))
		equal(e.T, "the wait", time.Since(start), 20*time.Second)
		wantErr(e.T, context.Cause(dead), leaselock.ErrLost)
		holder, _ := leaselock.Abandoned(next)
		equal(e.T, "abandoned by", holder, "dead")
		must(e.T, live.Err())
		equal(e.T, "shares", e.shares(), "live:0 next:1 long:2")
		equal(e.T, "the spec's duration", *e.lease().Spec.LeaseDurationSeconds, 3600)
		must(e.T, e.peer("long").unclaim("long"))
		equal(e.T, "the spec's duration", *e.lease().Spec.LeaseDurationSeconds, 15)
	})
}

func TestALostShareKeepsItsClientsGoroutinesOut(t *testing.T) {
	inVirtualTime(t, func(e *env) {
		a := e.peer("a")
		held := e.acquire(e.Context(), a.reader())
		writer := e.start(e.Context(), a.lock())
		e.queued("a")
		must(e.T, a.ForceRelease(e.Context(), a.inspect()))
		e.lost(held)
		e.waiting(writer)
		must(e.T, leaselock.TryDo(e.Context(), e.peer("b").lock(), nothing)) // Other Clients are not held up.
		wantErr(e.T, a.reader().Release(held), leaselock.ErrLost)
		e.granted(writer)
	})
}

func TestAllKindsWaitInOneLineAndThoseWhoFitEnterTogether(t *testing.T) {
	inVirtualTime(t, func(e *env) {
		release, start := e.blocked(), time.Now().Add(time.Minute)
		var wg sync.WaitGroup
		names := []string{"r", "r", "r", "w", "s", "s", "s", "s", "w", "r"}
		entered := make([]time.Duration, len(names))
		for i, name := range names {
			p := e.peer(name)
			l := map[string]*leaselock.Lock{"r": p.reader(), "w": p.lock(), "s": p.semaphore(2)}[name]
			wg.Go(func() {
				if err := leaselock.Do(e.Context(), l, func(context.Context) error {
					entered[i] = time.Since(start).Round(time.Second)
					time.Sleep(20 * time.Second) // Longer than a TTL, so entries must be refreshed.
					return nil
				}); err != nil {
					e.Error(err)
				}
			})
			e.queued(names[:i+1]...)
		}
		time.Sleep(time.Until(start))
		release()
		wg.Wait()
		equal(e.T, "times of entry", fmt.Sprint(entered), "[0s 0s 0s 20s 40s 40s 1m0s 1m0s 1m20s 1m40s]")
	})
}

func TestAStreamOfEitherKindStarvesNeither(t *testing.T) {
	for _, stream := range []string{"readers", "readers that try", "readers of the same Client", "writers"} {
		t.Run(stream, func(t *testing.T) {
			inMemory(t, func(e *env) {
				ctx, stop := context.WithCancel(e.Context())
				var wg sync.WaitGroup
				defer wg.Wait()
				defer stop()
				victim := e.peer("victim")
				wanted := victim.lock()
				for range 3 {
					l, do := e.peer("stream").reader(), leaselock.Do
					switch stream {
					case "readers that try":
						do = leaselock.TryDo
					case "readers of the same Client":
						l = victim.reader()
					case "writers":
						l, wanted = e.peer("stream").lock(), victim.reader()
					}
					wg.Go(func() {
						for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
							_ = do(ctx, l, func(context.Context) error {
								time.Sleep(time.Second)
								return nil
							})
						}
					})
					time.Sleep(300 * time.Millisecond)
				}
				must(e.T, leaselock.Do(e.within(3*time.Second), wanted, nothing))
			})
		})
	}
}

func TestSharesThatKeepTryingLeaveAFreeLeaseToASlowerWriter(t *testing.T) {
	work := func(context.Context) error {
		time.Sleep(time.Second)
		return nil
	}
	for name, try := range map[string]func(context.Context, *peer){
		"TryDo": func(ctx context.Context, p *peer) { _ = leaselock.TryDo(ctx, p.reader(), work) },
		"Claim": func(ctx context.Context, p *peer) {
			if _, err := p.Claim(ctx, p.e.key, "stream", anHour, leaselock.WithLimit(2)); err == nil {
				_ = work(ctx)
				_ = p.Unclaim(ctx, p.e.key, "stream")
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			inMemory(t, func(e *env) {
				ctx, stop := context.WithCancel(e.Context())
				var wg sync.WaitGroup
				defer wg.Wait()
				defer stop()
				stream, writer := e.peer("stream"), e.peer("writer")
				wg.Go(func() {
					for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
						try(ctx, stream)
					}
				})
				time.Sleep(100 * time.Millisecond)
				writer.tap.Set(away(50 * time.Millisecond))
				must(e.T, leaselock.Do(e.within(2*time.Second), writer.lock(), nothing))
			})
		})
	}
}

func TestADeadWriterKeepsSharesThatTryFromAFreeLeaseOnlyForAWhile(t *testing.T) {
	for sameClient, pause := range map[bool]time.Duration{true: time.Second, false: 15 * time.Second} {
		inMemory(t, func(e *env) {
			reader, writer := e.peer("a").reader(), e.peer("writer")
			held := e.acquire(e.Context(), reader)
			writing := e.start(e.Context(), writer.lock())
			e.queued("writer")
			writer.tap.Set(unreachable)
			must(e.T, reader.Release(held))
			trying := e.peer("b").reader()
			e.busy(trying, "writer")
			time.Sleep(pause)
			if !sameClient {
				trying = e.peer("c").reader()
			}
			must(e.T, leaselock.TryDo(e.Context(), trying, nothing))
			writer.tap.Set(nil)
			e.granted(writing)
		})
	}
}

func TestADeadOrCancelledWriterDoesNotKeepReadersOut(t *testing.T) {
	for dies, longest := range map[bool]time.Duration{false: time.Second, true: 15 * time.Second} {
		inMemory(t, func(e *env) {
			e.peer("a").claimShare("for good", 64)
			ctx, cancel := context.WithCancel(e.Context())
			writer := e.peer("writer")
			e.start(ctx, writer.lock())
			e.queued("writer")
			reader := e.start(e.Context(), e.peer("reader").reader())
			time.Sleep(time.Minute)
			e.waiting(reader)
			if dies {
				writer.tap.Set(unreachable)
			}
			cancel()
			start := time.Now()
			e.granted(reader)
			between(e.T, "the wait", time.Since(start), 0, longest)
			e.queued()
		})
	}
}

func TestRenewalsOfSharesDoNotFailEachOther(t *testing.T) {
	onServers(t, func(e *env) {
		a, b := e.peer("a"), e.peer("b")
		first, second := e.acquire(e.Context(), a.reader(anHour)), e.acquire(e.Context(), b.reader(anHour))
		before := a.tap.Count() + b.tap.Count()
		for range 3 {
			must(e.T, a.reader().Renew(first))
			must(e.T, b.reader().Renew(second))
		}
		equal(e.T, "requests", a.tap.Count()+b.tap.Count()-before, 6)
	})
}

func TestAnUncontendedShareIsTwoRequests(t *testing.T) {
	onServers(t, func(e *env) {
		a := e.peer("a", anHour)
		must(e.T, leaselock.Do(e.Context(), a.reader(), nothing))
		before := a.tap.Count()
		for _, limit := range []int{1, 8, 64} {
			must(e.T, leaselock.Do(e.Context(), a.semaphore(limit), nothing))
		}
		equal(e.T, "requests", a.tap.Count()-before, 6)
	})
}

func TestReleasesOfSharesThatCrossFreeTheLease(t *testing.T) {
	e := onServer(t)
	a, b := e.peer("a", anHour), e.peer("b", anHour)
	first, second := e.acquire(e.Context(), a.reader()), e.acquire(e.Context(), b.reader())
	must(t, a.reader().Renew(first))
	a.tap.Once("patch", func(c testenv.Call) (*http.Response, error) {
		if err := b.reader().Release(second); err != nil {
			t.Error(err)
		}
		return c.Send()
	})
	must(t, a.reader().Release(first))
	equal(t, "holder", e.holder(), "")
}

func TestAMalformedShareIsClearedOnlyOnceItCannotBeLive(t *testing.T) {
	inVirtualTime(t, func(e *env) {
		e.peer("a").claim("a", leaselock.WithTTL(40*time.Second), leaselock.WithLimit(4))
		e.edit(func(l *coordinationv1.Lease) { l.Annotations["leaselock/share-00"] = `{"holder":` })
		start := time.Now()
		e.acquire(e.Context(), e.peer("b").semaphore(4))
		equal(e.T, "the wait", time.Since(start), 40*time.Second)
		equal(e.T, "shares", e.shares(), "b:0")
	})
}

func TestPruneSparesALeaseWithALiveShare(t *testing.T) {
	inVirtualTime(t, func(e *env) {
		a := e.peer("a")
		a.claim("short", leaselock.WithTTL(time.Second), leaselock.WithLimit(2))
		a.claim("long", anHour, leaselock.WithLimit(2))
		time.Sleep(30 * time.Minute)
		equal(e.T, "listed", a.list(nil), "pool=leaselock-shares")
		equal(e.T, "pruned", a.prune(nil, 0), 0)
		time.Sleep(time.Hour)
		synctest.Wait()
		equal(e.T, "pruned", a.prune(nil, 0), 1)
	})
}

func TestBadSharesAreRefusedWithTheFix(t *testing.T) {
	c := offline(t)
	for _, limit := range []int{-1, 0, 65} {
		_, err := c.NewSemaphore(fakeKey, limit)
		wantAPI(t, err, isInvalid, "use 1 to 64")
		_, err = c.Claim(t.Context(), fakeKey, "a", anHour, leaselock.WithLimit(limit))
		wantAPI(t, err, isInvalid, "use 1 to 64")
	}
	_, err := c.NewReadLock(fakeKey, leaselock.WithSharedCount())
	wantAPI(t, err, isInvalid, "give it to NewLock")
	_, err = c.NewSemaphore(fakeKey, 2, leaselock.WithLimit(2))
	wantAPI(t, err, isInvalid, "give it to Claim, Extend")
	_, err = c.Claim(t.Context(), fakeKey, strings.Repeat("a", 1025), anHour, leaselock.WithLimit(2))
	wantAPI(t, err, isInvalid, "1024 bytes")
}
