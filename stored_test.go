package leaselock_test

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordinationapply "k8s.io/client-go/applyconfigurations/coordination/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// These test what happens when that which is stored is not what was meant.

// webhook has the server pass the namespace's Leases through mutate, which is given the old one too.
func (e *env) webhook(mutate func(lease, old *coordinationv1.Lease)) {
	e.Helper()
	var called atomic.Bool
	server := httptest.NewTLSServer(&admission.Webhook{Handler: admission.HandlerFunc(func(
		_ context.Context, req admission.Request,
	) admission.Response {
		var lease, old coordinationv1.Lease
		_ = json.Unmarshal(req.OldObject.Raw, &old) // There is none on create.
		if err := json.Unmarshal(req.Object.Raw, &lease); err != nil || lease.Name == "probe" {
			called.Store(true)
			return admission.Allowed("")
		}
		mutate(&lease, &old)
		changed, _ := json.Marshal(lease)
		return admission.PatchResponseFromRaw(req.Object.Raw, changed)
	})})
	e.Cleanup(server.Close)
	config := &admissionv1.MutatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: e.key.Namespace},
		Webhooks: []admissionv1.MutatingWebhook{{
			Name: "leases.example.com", AdmissionReviewVersions: []string{"v1"},
			SideEffects: ptr.To(admissionv1.SideEffectClassNone), FailurePolicy: ptr.To(admissionv1.Ignore),
			NamespaceSelector: &metav1.LabelSelector{
				MatchLabels: map[string]string{corev1.LabelMetadataName: e.key.Namespace},
			},
			ClientConfig: admissionv1.WebhookClientConfig{
				URL: &server.URL, CABundle: pem.EncodeToMemory(&pem.Block{
					Type: "CERTIFICATE", Bytes: server.Certificate().Raw,
				}),
			},
			Rules: leaseWrites,
		}},
	}
	must(e.T, e.ctrl.Create(e.Context(), config))
	testenv.Eventually(e.T, "the webhook to be called", func() bool {
		_, err := e.admin.Create(e.Context(), &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "probe"}},
			metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return err == nil && called.Load()
	})
}

var leaseWrites = []admissionv1.RuleWithOperations{{
	Operations: []admissionv1.OperationType{admissionv1.Create, admissionv1.Update},
	Rule: admissionv1.Rule{
		APIGroups: []string{"coordination.k8s.io"}, APIVersions: []string{"v1"}, Resources: []string{"leases"},
	},
}}

func shorten(lease, _ *coordinationv1.Lease) {
	if lease.Spec.LeaseDurationSeconds != nil {
		lease.Spec.LeaseDurationSeconds = ptr.To[int32](2)
	}
}

func TestAGrantThatAWebhookShortensIsRefused(t *testing.T) {
	onServers(t, func(e *env) {
		e.webhook(shorten)
		a, names := e.peer("a", anHour), e.peer("a").names()
		must(e.T, names.Register(e.Context(), "", "the-name", app1))
		for range 2 { // By create, and then by patch.
			for _, err := range []error{
				leaselock.Do(e.Context(), a.lock(), nothing), leaselock.TryDo(e.Context(), a.lock(), nothing),
				leaselock.Do(e.Context(), a.reader(), nothing),
				a.tryClaim("a", anHour), a.tryClaim("a", anHour, leaselock.WithLimit(2)),
				names.TryLock(e.Context(), "", "the-name"),
			} {
				wantAPI(e.T, err, failed, "mutating admission")
			}
		}
		testenv.Eventually(e.T, "it all to be taken back", func() bool {
			return e.holder() == "" && e.at(theNameLease).holder() == "none"
		})
	})
}

func TestARenewalThatAWebhookAltersEndsTheHold(t *testing.T) {
	for name, alter := range map[string]func(lease, old *coordinationv1.Lease){
		"shorter":     shorten,
		"not renewed": func(lease, old *coordinationv1.Lease) { lease.Spec.RenewTime = old.Spec.RenewTime },
	} {
		t.Run(name, func(t *testing.T) {
			e := onServer(t)
			l, share, claimer := e.peer("a").lock(anHour), e.at("shared").peer("a").
				reader(anHour), e.at("claimed").peer("a")
			held, shared := e.acquire(e.Context(), l), e.acquire(e.Context(), share)
			claimer.claim("a", anHour)
			e.webhook(alter)
			wantErr(t, l.Renew(held), leaselock.ErrLost)
			wantErr(t, share.Renew(shared), leaselock.ErrLost)
			says(t, "the cause", context.Cause(held).Error(), "mutating admission")
			wantAPI(t, claimer.extend("a", anHour), failed, "mutating admission")
		})
	}
}

func TestAWebhookMayLengthenAHold(t *testing.T) {
	e := onServer(t)
	e.webhook(func(lease, _ *coordinationv1.Lease) { lease.Spec.LeaseDurationSeconds = ptr.To[int32](600) })
	e.contend(&section{}, 2, e.peer("a").lock(), e.peer("b").lock())
}

func TestAForcedDurationDoesNotShortenAHold(t *testing.T) {
	forBoth(t, func(e *env, newOwner func(string, time.Duration) owner) {
		a, b := newOwner("a", time.Minute), newOwner("b", time.Minute)
		must(e.T, a.try())
		forced := coordinationapply.Lease(e.key.Name, e.key.Namespace).
			WithSpec(coordinationapply.LeaseSpec().WithLeaseDurationSeconds(2))
		must(e.T, e.ctrl.Apply(e.Context(), forced, client.FieldOwner("gitops"), client.ForceOwnership))
		wantHeld(e.T, b.try(), "a")
		time.Sleep(2500 * time.Millisecond)
		wantHeld(e.T, b.try(), "a")
	})
}

func (e *env) setFinalizers(finalizers ...string) {
	e.Helper()
	e.edit(func(l *coordinationv1.Lease) { l.Finalizers = finalizers })
}

func TestATerminatingLeaseIsNeverGranted(t *testing.T) {
	test := func(e *env) {
		a := e.peer("a")
		must(e.T, leaselock.Do(e.Context(), a.lock(), nothing)) // So it remembers the Lease as free.
		e.setFinalizers("example.com/backup")
		equal(e.T, "pruned", e.peer("b").prune(nil, 0), 1)
		equal(e.T, "pruned again", e.peer("b").prune(nil, 0), 0)
		for _, err := range []error{
			leaselock.TryDo(e.Context(), a.lock(), nothing), leaselock.TryDo(e.Context(), a.reader(), nothing),
			a.tryClaim("a", anHour),
		} {
			wantHeld(e.T, err, "example.com/backup")
			says(e.T, "the refusal", err.Error(), "being deleted")
		}
		waiter := e.start(e.Context(), a.lock())
		e.waiting(waiter)
		e.setFinalizers()
		e.granted(waiter)
	}
	inMemory(t, test)
	onServers(t, test)
}

func TestAHoldEndsWhenItsLeaseIsTerminating(t *testing.T) {
	forBoth(t, func(e *env, newOwner func(string, time.Duration) owner) {
		a := newOwner("a", time.Hour)
		must(e.T, a.try())
		e.setFinalizers("example.com/backup")
		e.remove()
		wantAPI(e.T, a.renew(), failed, "deleted")
	})
}

func TestATerminatingNameIsNobodys(t *testing.T) {
	e := onServer(t)
	ctx, r := e.Context(), e.peer("a").names()
	must(t, r.Register(ctx, "", "the-name", app1))
	must(t, r.Register(ctx, "", "old", app1))
	e.at(theNameLease).setFinalizers("example.com/backup")
	must(t, r.Deregister(ctx, "", "the-name", app1))
	wantAPI(t, r.TryLock(ctx, "", "the-name"), apierrors.IsNotFound, "example.com/backup")
	wantAPI(t, r.Rename(ctx, "", "old", "the-name", app1), apierrors.IsAlreadyExists, "being deleted")
	e.owns("old", app1)
}

func TestAToolThatWritesOnlyAHolderKeepsTheLease(t *testing.T) {
	for name, before := range map[string]func(*env){
		"after a release": func(e *env) { must(e.T, leaselock.Do(e.Context(), e.peer("a").lock(), nothing)) },
		"after an Unclaim": func(e *env) {
			e.peer("a").claim("a", leaselock.WithTTL(time.Second))
			must(e.T, e.peer("a").unclaim("a"))
		},
		"after a share": func(e *env) { must(e.T, leaselock.Do(e.Context(), e.peer("a").reader(), nothing)) },
		"after a release in format 1": func(e *env) {
			must(e.T, leaselock.Do(e.Context(), e.peer("a").lock(), nothing))
			e.edit(func(l *coordinationv1.Lease) { l.Spec.LeaseDurationSeconds = ptr.To[int32](15) })
		},
		"over a dead hold": func(e *env) { e.peer("a").claim("a", leaselock.WithTTL(time.Second)) },
	} {
		t.Run(name, func(t *testing.T) {
			inMemory(t, func(e *env) {
				before(e)
				e.edit(func(l *coordinationv1.Lease) { l.Spec.HolderIdentity = ptr.To("terraform") })
				_, err := e.peer("b").lock().Acquire(e.within(time.Hour))
				wantHeld(e.T, err, "terraform")
				e.edit(func(l *coordinationv1.Lease) { l.Spec.HolderIdentity = nil })
				e.acquire(e.Context(), e.peer("b").lock())
			})
			e := onServer(t)
			before(e)
			e.edit(func(l *coordinationv1.Lease) { l.Spec.HolderIdentity = ptr.To("terraform") })
			equal(t, "its expiry", e.peer("b").inspect().Expires, time.Time{})
		})
	}
}

func TestForceReleaseSparesSuchAToolsNextHold(t *testing.T) {
	test := func(e *env) {
		admin := e.peer("admin")
		set := func(holder *string) { e.edit(func(l *coordinationv1.Lease) { l.Spec.HolderIdentity = holder }) }
		e.blocked()()
		set(ptr.To("terraform"))
		seen := admin.inspect()
		set(nil)
		time.Sleep(time.Second) // Only the server's time, in whole seconds, tells the two holds apart.
		set(ptr.To("terraform"))
		e.untouched(func() { must(e.T, admin.ForceRelease(e.Context(), seen)) })
		must(e.T, admin.ForceRelease(e.Context(), admin.inspect()))
		equal(e.T, "holder", e.holder(), "")
	}
	inMemory(t, test)
	test(onServer(t))
}

func TestKorifisNextLockIsANewOne(t *testing.T) {
	test := func(e *env) {
		ctx, r, stored := e.Context(), e.peer("a").names(leaselock.WithTTL(2*time.Second)), e.at(theNameLease)
		must(e.T, r.Register(ctx, "", "the-name", app1))
		must(e.T, r.TryLock(ctx, "", "the-name"))
		stored.edit(func(l *coordinationv1.Lease) { l.Spec.HolderIdentity = ptr.To("none") })
		time.Sleep(2100 * time.Millisecond)
		stored.edit(func(l *coordinationv1.Lease) { l.Spec.HolderIdentity = ptr.To("locked") })
		wantHeld(e.T, r.TryLock(ctx, "", "the-name"), "locked")
	}
	inMemory(t, test)
	onServers(t, test)
}

func TestADryRunClientIsRefused(t *testing.T) {
	test := func(e *env) {
		dry := client.NewDryRunClient(e.ctrl)
		e.at("free").blocked()()
		must(e.T, e.peer("a").names().Register(e.Context(), "", "taken", app1))
		c, err := leaselock.New(client.WithFieldOwner(dry, "wrapped"))
		must(e.T, err)
		a := &peer{Client: c, e: e}
		for _, err := range []error{
			leaselock.Do(e.Context(), a.lock(), nothing), leaselock.Do(e.Context(), a.lockOn("free"), nothing),
			a.tryClaim("a", anHour),
			a.names().Register(e.Context(), "", "new", app1), a.names().Deregister(e.Context(), "", "taken", app1),
		} {
			wantAPI(e.T, err, failed, "dry run")
		}
		obj := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: e.key.Namespace, Name: "bucket"}}
		must(e.T, e.ctrl.Create(e.Context(), obj))
		store, err := leaselock.ObjectLabels(dry, obj)
		must(e.T, err)
		_, err = connectorLease(e, "a").Obtain(e.Context(), store)
		wantAPI(e.T, err, failed, "dry run")
	}
	test(fakes["ControllerFake"](t))
	test(onServer(t))
}

func TestAnOwnerThatIsMadeAgainReplacesItsNamesake(t *testing.T) {
	everywhere(t, func(e *env) {
		other := metav1.OwnerReference{APIVersion: "v1", Kind: "Secret", Name: "n", UID: "0"}
		owner := metav1.OwnerReference{APIVersion: "v1", Kind: "Node", Name: "n", UID: "1", Controller: ptr.To(true)}
		a := e.peer("a")
		a.claim("a", anHour, leaselock.WithOwnerReference(other))
		a.claim("a", anHour, leaselock.WithOwnerReference(owner))
		must(e.T, a.unclaim("a"))
		owner.UID = "2"
		must(e.T, leaselock.Do(e.Context(), a.lock(leaselock.WithOwnerReference(owner)), nothing))
		owners := e.lease().OwnerReferences
		equal(e.T, "owners", len(owners), 2)
		equal(e.T, "their UIDs", owners[0].UID+owners[1].UID, "02")
	})
}

func TestAReleaseSurvivesAnnotationsThatComeAndGo(t *testing.T) {
	onServers(t, func(e *env) {
		a := e.peer("a")
		l := a.lock(anHour)
		held := e.acquire(e.Context(), l)
		a.tap.Set(forVerb("patch", func(c testenv.Call) (*http.Response, error) {
			e.edit(func(l *coordinationv1.Lease) { l.Annotations = nil })
			defer e.edit(func(l *coordinationv1.Lease) { l.Annotations = map[string]string{"theirs": "x"} })
			return c.Send()
		}))
		must(e.T, l.Release(held))
		equal(e.T, "holder", e.holder(), "")
	})
}

// fillAnnotations leaves this many bytes of room.
func (e *env) fillAnnotations(room int) {
	e.Helper()
	e.edit(func(l *coordinationv1.Lease) {
		size := len("filler") + room
		for key, value := range l.Annotations {
			size += len(key) + len(value)
		}
		l.Annotations["filler"] = strings.Repeat("x", apivalidation.TotalAnnotationSizeLimitB-size)
	})
}

func TestAnnotationsAtTheSizeLimit(t *testing.T) {
	onServers(t, func(e *env) {
		e.peer("a").claim("a", anHour)
		e.fillAnnotations(0)
		b := e.peer(strings.Repeat("b", 200))
		l := b.lock(anHour) // Writes of this size are slow, and time is not the subject.
		waiter := e.start(e.Context(), l)
		e.waiting(waiter)
		e.queued()
		must(e.T, e.peer("a").unclaim("a"))
		held := e.granted(waiter)
		wantErr(e.T, e.peer("c").tryClaim("c", anHour), leaselock.ErrHeld)
		must(e.T, l.Renew(held))
		must(e.T, l.Release(held))
		wantAPI(e.T, leaselock.Do(e.Context(), b.reader(), nothing), failed, "does not fit")
		equal(e.T, "holder", e.holder(), "")
	})
}
