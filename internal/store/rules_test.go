package store

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

func TestWhatAnErrorMeans(t *testing.T) {
	leases := coordinationv1.Resource("leases")
	generic := func(code int, fromProxy bool) error {
		return apierrors.NewGenericServerResponse(code, "", leases, "pool", "text", 0, fromProxy)
	}
	forbidden := func(why string) error { return apierrors.NewForbidden(leases, "pool", errors.New(why)) }
	for _, c := range []struct {
		verb   verb
		err    error
		fault  Fault
		advice string
	}{
		{verbGet, apierrors.NewNotFound(leases, "pool"), Race, ""},
		{verbGet, apierrors.NewNotFound(schema.GroupResource{}, ""), Race, ""},
		{verbGet, generic(http.StatusNotFound, false), Transient, ""},
		{verbGet, generic(http.StatusNotFound, true), Transient, "proxy"},
		{verbCreate, generic(http.StatusConflict, true), Transient, "proxy"},
		{verbPatch, generic(http.StatusUnprocessableEntity, true), Transient, "proxy"},
		{verbPatch, generic(http.StatusUnsupportedMediaType, true), Unknown, "proxy"},
		{verbPatch, generic(http.StatusUnauthorized, true), Denied, "proxy"},
		{verbPatch, generic(http.StatusTooManyRequests, true), Busy, ""},
		{verbPatch, generic(http.StatusUnprocessableEntity, false), Race, ""},
		{verbPatch, errors.New("testing value /spec failed: test failed"), Race, ""},
		{verbPatch, apierrors.NewInvalid(schema.GroupKind{}, "pool", nil), Rejected, ""},
		{verbCreate, apierrors.NewAlreadyExists(leases, "pool"), Race, ""},
		{verbCreate, apierrors.NewNotFound(schema.GroupResource{Resource: "namespaces"},
			"ns"), Permanent, "namespace is missing"},
		{verbDelete, apierrors.NewConflict(leases, "pool", nil), Race, ""},
		{verbPatch, apierrors.NewUnauthorized("expired"), Denied, "credentials"},
		{verbPatch, forbidden(`User "u" cannot patch resource "leases"`), Denied, `needs the verb "patch"`},
		{verbCreate, forbidden("exceeded quota: q"), Permanent, "ResourceQuota"},
		{
			verbCreate,
			forbidden(
				"cannot set blockOwnerDeletion if an ownerReference refers to a resource you can't set finalizers on"),
			Permanent, "BlockOwnerDeletion",
		},
		{verbPatch, forbidden("cannot set an ownerRef on a resource you can't delete"), Permanent, `"delete"`},
		{verbPatch, forbidden(`admission webhook "w" denied the request`), Permanent, "admission"},
		{verbGet, apierrors.NewServiceUnavailable("starting"), Transient, ""},
		{verbGet, syscall.ECONNREFUSED, Transient, ""},
		{verbGet, context.DeadlineExceeded, Transient, ""},
		{verbGet, Final(apierrors.NewServiceUnavailable("down")), Permanent, ""},
		{verbGet, errors.New("boom"), Unknown, ""},
	} {
		e := &Error{verb: c.verb, fault: classify(c.verb, c.err), err: c.err}
		if advice := e.advice(); e.fault != c.fault || !strings.Contains(advice, c.advice) ||
			c.advice == "" && advice != "" {
			t.Errorf("%v, %v: got %v with the advice %q, want %v with %q",
				c.verb, c.err, e.fault, advice, c.fault, c.advice)
		}
		if e.fault == Transient && (apierrors.IsNotFound(e) || apierrors.IsAlreadyExists(e)) {
			t.Errorf("%v, %v: a caller would take it for the server's word", c.verb, c.err)
		}
	}
}

func TestWhatTheClocksSay(t *testing.T) {
	local := time.Date(2026, 1, 1, 0, 0, 0, 5e8, time.UTC)
	ahead := func(d, age time.Duration) *sample {
		at := local.Add(-age)
		return &sample{shown: at.Add(d).Truncate(time.Second), sent: at, received: at}
	}
	for _, c := range []struct {
		name         string
		server, date *sample
		want         string // Stamp, Earliest and Latest from the local time; Checked; Disputed
	}{
		{"no second clock", nil, nil, "0s 0s 0s false false"},
		{"the Date agrees", nil, ahead(0, 0), "0s -500ms 0s true false"},
		{"the Date nearly agrees", nil, ahead(-600*time.Millisecond, 0), "0s -1.5s 0s true false"},
		{"the Date is ahead", nil, ahead(time.Minute, 0), "59.5s 0s 1m0.5s false true"},
		{"the Date is behind", nil, ahead(-time.Minute, 0), "-1m0.5s -1m0.5s -59.5s false true"},
		{"the server outranks the Date", ahead(0, 0), ahead(time.Minute, 0), "0s -500ms 0s true false"},
		{"the server is ahead", ahead(time.Minute, 0), nil, "59.5s 0s 1m0.5s true false"},
		{"the server is behind", ahead(-time.Minute, 0), ahead(0, 0), "-1m0.5s -1m0.5s -59.5s true false"},
		{"the server spoke long ago", ahead(time.Minute, time.Hour), nil, "0s 0s 0s false false"},
	} {
		now := reckon(local, c.server, c.date)
		if got := fmt.Sprint(now.Stamp.Sub(local), now.Earliest.Sub(local), now.Latest.Sub(local), now.Checked,
			now.Disputed); got != c.want {
			t.Errorf("%s: got %s, want %s", c.name, got, c.want)
		}
	}
}
