package leaselock_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/events"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

func TestAReasonLastsAsLongAsItsHold(t *testing.T) {
	everywhere(t, func(e *env) {
		a, b, why := e.peer("a"), e.peer("b"), leaselock.WithReason("upgrade \"1\"\n")
		shows := func(want string) {
			e.Helper()
			s := b.inspect()
			if len(s.Shares) > 0 {
				s = s.Shares[0]
			}
			equal(e.T, "the Status's reason", s.Reason, want)
			equal(e.T, "the refusal's reason",
				wantHeld(e.T, leaselock.TryDo(e.Context(), b.lock(), nothing), s.Holder).Reason, want)
		}
		for _, l := range []*leaselock.Lock{a.lock(why), a.reader(why)} {
			held := e.acquire(e.Context(), l)
			shows("upgrade \"1\"\n")
			next := e.start(e.Context(), e.peer("next").lock(leaselock.WithReason("mine")))
			e.queued("next")
			must(e.T, l.Renew(held))
			must(e.T, l.Release(held))
			e.granted(next)
			shows("mine")
			must(e.T, b.ForceRelease(e.Context(), b.inspect()))
		}
		a.claim("a", anHour, why)
		must(e.T, a.extend("a", anHour))
		shows("upgrade \"1\"\n")
		a.claim("a", anHour, leaselock.WithReason("later"), leaselock.WithRenewBelow(time.Minute))
		shows("later")
		e.steal("a") // Another implementation, under the same name.
		shows("")
	})
	_, err := offline(t).NewLock(fakeKey, leaselock.WithReason(strings.Repeat("x", 257)))
	wantAPI(t, err, isInvalid, "256 bytes")
}

func TestAbandonedNamesAHolderThatNeverReleased(t *testing.T) {
	everywhere(t, func(e *env) {
		abandoned := func(l leaselock.Locker) (got string) {
			must(e.T, leaselock.Do(e.Context(), l, func(ctx context.Context) error {
				holder, ok := leaselock.Abandoned(ctx)
				got = fmt.Sprint(holder, " ", ok)
				return nil
			}))
			return got
		}
		b := e.peer("b")
		for _, l := range []leaselock.Locker{b.lock(), b.reader(), leaselock.All(b.lock(), b.lockOn("z"))} {
			e.peer("a").claim("dead", leaselock.WithTTL(time.Second))
			equal(e.T, "after a death", abandoned(l), "dead true")
			equal(e.T, "after a release", abandoned(l), " false")
		}
		_, ok := leaselock.Abandoned(e.Context())
		equal(e.T, "without a hold", ok, false)
	})
}

func TestAbandonedSurvivesALostReply(t *testing.T) {
	inMemory(t, func(e *env) {
		b := e.peer("b")
		e.plant(heldSpec("dead", time.Second, 0))
		b.tap.Once("patch", loseReply)
		holder, _ := leaselock.Abandoned(e.acquire(e.Context(), b.lock()))
		equal(e.T, "abandoned by", holder, "dead")
	})
}

func TestBothSidesOfADeadlockCanBeReadFromTheLog(t *testing.T) {
	inMemory(t, func(e *env) {
		var logA, logB logBook
		a, b := e.peer("a", leaselock.WithLogger(logA.logger())), e.peer("b", leaselock.WithLogger(logB.logger()))
		inX, inY := e.acquire(e.Context(), a.lockOn("x", leaselock.WithReason("moving"))), e.acquire(e.Context(),
			b.lockOn("y"))
		e.start(inX, a.lockOn("y"))
		e.start(inY, b.lockOn("x"))
		time.Sleep(15 * time.Second)
		equal(e.T, "the log of a wait within the TTL", logA.String()+logB.String(), "")
		time.Sleep(2 * time.Second)
		says(e.T, "a's log", logA.String(), `"lease"="default/y"`, `"holder"="b"`, `"sameClient"=false`,
			`"waiterHolds"=["default/x"]`)
		says(e.T, "b's log", logB.String(), `"holder"="a"`, `"reason"="moving"`, `"heldFor"="16s"`,
			`"waiterHolds"=["default/y"]`)
		time.Sleep(time.Hour)
		logA.await(e.T, "Still waiting", 10)
	})
}

func TestADroppedContextCanBeReadFromTheLog(t *testing.T) {
	inMemory(t, func(e *env) {
		var log logBook
		l := e.peer("a", leaselock.WithLogger(log.logger())).lock()
		e.acquire(e.Context(), l)
		e.start(e.Context(), l)
		time.Sleep(17 * time.Second)
		says(e.T, "the log", log.String(), `"holder"="a"`, `"sameClient"=true`, `"waiterHolds"=[]`)
	})
}

func TestHealthzFailsWhileALostHoldIsStuck(t *testing.T) {
	inVirtualTime(t, func(e *env) {
		a := e.peer("a")
		l := a.lock()
		held := e.acquire(e.Context(), l)
		time.Sleep(time.Minute)
		must(e.T, a.Healthz(nil))
		e.remove()
		e.lost(held)
		time.Sleep(15 * time.Second)
		must(e.T, a.Healthz(nil))
		time.Sleep(time.Second)
		wantAPI(e.T, a.Healthz(nil), failed, "default/pool")
		wantErr(e.T, l.Release(held), leaselock.ErrLost)
		must(e.T, a.Healthz(nil))
	})
}

const eventsFeature = "WithEvents"

func TestEventsThroughARealRecorder(t *testing.T) {
	e := onServer(t)
	rule := rbacv1.PolicyRule{
		APIGroups: []string{"events.k8s.io"}, Resources: []string{"events"}, Verbs: documentedVerbs(t)[eventsFeature],
	}
	broadcaster := events.NewBroadcaster(&events.EventSinkImpl{
		Interface: kubernetes.NewForConfigOrDie(e.plane.User(t, e.key.Namespace, rule)).EventsV1(),
	})
	must(t, broadcaster.StartRecordingToSinkWithContext(e.Context()))
	defer broadcaster.Shutdown()
	recorded := leaselock.WithEvents(broadcaster.NewRecorder(scheme.Scheme, "example.com/test"))
	a, admin := e.peer("a"), e.peer("admin", recorded)

	l := a.lock(recorded, anHour)
	e.contend(&section{}, 2, l, admin.lock())
	admin.claim("dead", leaselock.WithTTL(time.Second))
	held := e.acquire(e.Context(), l)
	must(t, admin.ForceRelease(e.Context(), admin.inspect()))
	wantErr(t, l.Renew(held), leaselock.ErrLost)
	wantErr(t, l.Release(held), leaselock.ErrLost)
	admin.claim("gone", anHour)
	admin.claim("next", anHour, takeOverFrom("gone"))

	var notes []string
	testenv.Eventually(t, "four Events", func() bool {
		list, err := e.plane.Clientset().EventsV1().Events(e.key.Namespace).List(e.Context(), metav1.ListOptions{})
		must(t, err)
		notes = nil
		for _, event := range list.Items {
			equal(t, "what it is about", event.Regarding.Kind+string(event.Regarding.UID),
				"Lease"+string(e.lease().UID))
			notes = append(notes, event.Reason+": "+event.Note)
		}
		return len(notes) >= 4
	})
	slices.Sort(notes)
	equal(t, "Events", strings.Join(notes, "\n"), `ForceReleased: "admin" ended the hold of "a" by force
LockLost: "a" lost its hold (taken), so its work may be half done
TakenOver: "a" took over from "dead", which never released
TakenOver: "next" took over from "gone", which never released`)
}
